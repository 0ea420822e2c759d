//! Keeps the graphs of recent programs on the server, and launches them.

use std::num::NonZeroUsize;
use std::sync::Arc;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use futures_util::FutureExt;
use lru::LruCache;
use telegpu_client::{Bool, BoundGraph, Client, Graph, Operand, Tensor};
use telegpu_graph::{Error, HostTensor, Result};

use crate::definition::{self, Ports};
use crate::program::{Call, Id, Program, Signature};

const CACHED_GRAPHS: NonZeroUsize = NonZeroUsize::new(512).unwrap();

pub(crate) struct Graphs {
    pub client: Client,
    /// A key also says whether the graph is guarded.
    cache: LruCache<(Signature, bool), Arc<Built>, RandomState>,
    pub created: u64,
    pub launches: u64,
}

pub(crate) struct Built {
    pub graph: Graph,
    ports: Ports,
    /// The offsets that are written into the graph. That is quicker, so an offset becomes an input only once it has changed.
    fixed: Vec<(Id, u64)>,
    moving: HashSet<Id>,
}

/// What makes a launch leave its state alone if it fails, or if one before it has.
#[derive(Clone)]
pub(crate) struct Guard {
    pub flag: Tensor,
    /// An output of the latest launch, which holds that launch's error if there was one.
    pub proof: Tensor,
}

impl Guard {
    pub fn new(client: &Client) -> Result<Self> {
        let cleared = || client.upload(&HostTensor::new([1], [Bool::from(false)])?);
        Ok(Self { flag: cleared()?, proof: cleared()? })
    }
}

impl Graphs {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            cache: LruCache::with_hasher(CACHED_GRAPHS, RandomState::default()),
            created: 0,
            launches: 0,
        }
    }

    pub fn of(&mut self, program: &Program, is_guarded: bool) -> Result<Arc<Built>> {
        let key = (program.signature.clone(), is_guarded);
        let mut moving = HashSet::default();
        if let Some(built) = self.cache.get(&key) {
            let moved = built
                .fixed
                .iter()
                .filter(|&&(id, offset)| program.values[id].movable_offset() != Some(offset));
            moving.extend(moved.map(|&(id, _)| id));
            // The cause of a refusal may pass, as a quota's does.
            let was_refused = matches!(built.graph.ready().now_or_never(), Some(Err(_)));
            if moving.is_empty() && !was_refused {
                return Ok(built.clone());
            }
            moving.extend(&built.moving);
        }
        let (definition, ports) = definition::write(program, &moving, is_guarded);
        let graph = self.client.build_graph(BoundGraph::new(definition, Default::default()))?;
        let offsets =
            program.values.iter().enumerate().filter_map(|(id, value)| Some((id, value.movable_offset()?)));
        let fixed = offsets.filter(|(id, _)| !moving.contains(id)).collect();
        let built = Arc::new(Built { graph, ports, fixed, moving });
        self.cache.put(key, built.clone());
        self.created += 1;
        Ok(built)
    }

    /// Queues a call, and gives its outputs their tensors. A guard gets the new proof.
    pub fn launch(&mut self, call: &Call, guard: Option<&mut Guard>) -> Result<()> {
        let built = self.of(&call.program, guard.is_some())?;
        let guard = guard.zip(built.ports.guard.as_ref());
        let mut launch = built.launch(call)?;
        if let Some((guard, ports)) = &guard {
            launch = launch.input(&ports.flag, &guard.flag).input(&ports.earlier_proof, &guard.proof);
        }
        let mut made = launch.resident()?;
        self.launches += 1;
        let mut take = |name| made.remove(name).ok_or_else(|| Error::internal("a launch lacks an output"));
        for (name, memory) in built.ports.outputs.iter().zip(&call.outputs) {
            memory.set(take(name));
        }
        if let Some((guard, ports)) = guard {
            guard.proof = take(&ports.proof)?;
        }
        Ok(())
    }

    /// Queues a call whose one output goes over a tensor. Unlike an assignment, that mends a tensor which holds an error.
    pub fn launch_over(&mut self, call: &Call, target: &Tensor) -> Result<()> {
        let built = self.of(&call.program, false)?;
        built.launch(call)?.output(&built.ports.outputs[0], target).resident()?;
        self.launches += 1;
        Ok(())
    }
}

impl Built {
    pub fn inputs(&self, call: &Call) -> impl Iterator<Item = Result<(&String, Operand)>> {
        let tensors =
            self.ports.inputs.iter().map(|(name, position)| Ok((name, call.inputs[*position].operand()?)));
        tensors
            .chain(self.ports.packs.iter().map(|pack| Ok((&pack.name, pack.values(&call.program)?.into()))))
    }

    fn launch(&self, call: &Call) -> Result<telegpu_client::Launch> {
        self.inputs(call).try_fold(self.graph.launch(), |launch, input| {
            input.map(|(name, operand)| launch.input(name, operand))
        })
    }
}
