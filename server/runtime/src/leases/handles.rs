//! What a lease's handles name, as of the latest command that was admitted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use telegpu_graph::{Error, GraphDef, Result, refuse};
use telegpu_proto::command::{Handle, Operand, Targets};

use super::hazards::{Hazards, Place};
use super::prepared::{GraphVersion, PreparedCommands};
use super::snapshot::{Contents, SavedGraph, SavedTensor, summary};
use super::table::{Table, Weighed};
use crate::scheduler::{DeviceGraph, DeviceTensor};
use crate::settings::Limits;
use crate::users::{Share, User};

const FULL_GRAPHS_PER_LEASE: u64 = 4;
/// Walking a graph with more nodes than this would hold up the thread's other connections.
const LARGE_GRAPH_NODES: u64 = 256;

pub struct Handles {
    pub tensors: Table<Resident>,
    pub graphs: Table<KeptGraph>,
    /// Every command counts as a reader of device memory. When memory is tight, one that allocates counts as
    /// its writer, and so waits for all earlier commands.
    pub memory: Hazards,
    /// The most scratch that a launch may need which is still sending its segments.
    pub largest_scratch: u64,
    pub prepared: PreparedCommands,
    limit: usize,
    /// The lease's shares of its user's quotas for handles (`objects`) and for graph nodes (`nodes`).
    objects: Share,
    nodes: Share,
}

pub struct KeptGraph {
    pub device: Arc<DeviceGraph>,
    pub definition: Arc<GraphDef>,
    pub bindings: HashMap<String, Handle>,
    pub footprint: Footprint,
    /// How often the graph has been edited.
    pub edits: u64,
    /// Orders the graph's launches, which count as reads, against its edits, which count as writes.
    pub hazards: Hazards,
}

/// What a graph costs the front process in host memory.
#[derive(Clone, Copy)]
pub struct Footprint {
    /// An estimate of the graph's host memory, measured in nodes.
    pub nodes: u64,
    /// An estimate of the size of the reply to an inspection of the graph.
    pub inspection_bytes: u64,
}

impl KeptGraph {
    pub fn new(
        device: Arc<DeviceGraph>,
        definition: Arc<GraphDef>,
        bindings: HashMap<String, Handle>,
        footprint: Footprint,
    ) -> Self {
        Self { device, definition, bindings, footprint, edits: 0, hazards: Hazards::default() }
    }

    /// Lists the bound inputs and then the given ones, so that a given input overrides a binding.
    pub fn with_bindings<'a>(
        &'a self,
        given: impl IntoIterator<Item = (&'a String, &'a Operand)>,
    ) -> impl Iterator<Item = (&'a String, Operand)> {
        let bound = self.bindings.iter().map(|(name, &tensor)| (name, Operand::Resident(tensor)));
        bound.chain(given.into_iter().map(|(name, operand)| (name, operand.clone())))
    }

    /// Returns the inputs that a launch with these resident ones would overwrite: those that are lost if it fails, and
    /// those that it spares.
    fn overwritten_by_launch(&self, given: &[(String, Handle)]) -> (Vec<Handle>, HashSet<Handle>) {
        let graph = &self.device.graph;
        let given = HashMap::<_, _>::from_iter(given.iter().map(|(name, handle)| (name.as_str(), handle)));
        let handle = |&input: &usize| {
            given.get(graph.name(input)).copied().or(self.bindings.get(graph.name(input))).copied()
        };
        let spared = graph.states().iter().filter(|&&state| graph.flag().is_some_and(|flag| flag != state));
        let lost = graph.unspared_states().iter().chain(graph.donated());
        (lost.filter_map(handle).collect(), spared.filter_map(handle).collect())
    }

    pub fn version(&self, handle: Handle) -> GraphVersion {
        GraphVersion { handle, id: self.device.id, edits: self.edits }
    }

    pub fn is_large(&self) -> bool {
        self.footprint.nodes > LARGE_GRAPH_NODES
    }

    /// Returns how many inputs and outputs each launch has.
    pub fn tensor_count(&self) -> usize {
        self.device.graph.inputs().len() + self.device.graph.outputs().len()
    }
}

impl Weighed for KeptGraph {
    fn weight(&self) -> u64 {
        self.footprint.nodes
    }
}

/// Drops graphs. The worker is told at once, but large graphs are freed on a background thread, as that is slow.
pub fn discard(graphs: Vec<KeptGraph>) {
    if graphs.iter().map(KeptGraph::weight).sum::<u64>() > LARGE_GRAPH_NODES {
        let remains =
            graphs.into_iter().map(|kept| (kept.device.graph.clone(), kept.definition, kept.bindings));
        let remains = Vec::from_iter(remains);
        tokio::task::spawn_blocking(|| drop(remains));
    }
}

pub struct Resident {
    pub tensor: Arc<DeviceTensor>,
    pub hazards: Hazards,
}

impl Weighed for Resident {
    fn weight(&self) -> u64 {
        self.tensor.spec.bytes()
    }
}

impl Handles {
    pub fn new(limit: usize, user: &User) -> Self {
        Self {
            tensors: Table::new("tensor"),
            graphs: Table::new("graph"),
            memory: Hazards::default(),
            largest_scratch: 0,
            prepared: PreparedCommands::new(user),
            limit,
            objects: user.quotas.objects.count(0),
            nodes: user.quotas.nodes.count(0),
        }
    }

    /// Brings the user's totals up to date, after a command.
    pub fn settle(&mut self) {
        self.objects.resize(self.count() as u64);
        self.nodes.resize(self.graphs.total());
    }

    pub fn count(&self) -> usize {
        self.tensors.count() + self.graphs.count()
    }

    pub fn check_room(&self, new_handles: usize) -> Result<()> {
        if self.count() + new_handles > self.limit {
            refuse!(
                LimitExceeded,
                "a lease may have {} handles (--max-handles); free some tensors or graphs",
                self.limit
            );
        }
        if !self.objects.allowance().make_room(new_handles as u64) {
            refuse!(
                LimitExceeded,
                "you may have {} tensors and graphs in all your leases; free some",
                self.objects.allowance().limit()
            );
        }
        Ok(())
    }

    /// Fails if the lease or its user has no room for more nodes. Nodes are limited because they take host
    /// memory in both the front and the worker.
    pub fn check_node_room(&self, new_nodes: u64, limits: &Limits) -> Result<()> {
        const BULK_COUNTS: &str =
            "Each KiB of constants or code counts as a node, and the limit follows the server's --max-nodes";
        let held = self.graphs.total();
        let limit = (limits.max_nodes.get() as u64).saturating_mul(FULL_GRAPHS_PER_LEASE);
        if held + new_nodes > limit {
            refuse!(
                LimitExceeded,
                "a lease's graphs may have {limit} nodes together, and these have {held}; free some. {BULK_COUNTS}"
            );
        }
        if !self.nodes.allowance().make_room(new_nodes) {
            refuse!(
                LimitExceeded,
                "the graphs of all your leases may have {} nodes together; free some. {BULK_COUNTS}",
                self.nodes.allowance().limit()
            );
        }
        Ok(())
    }

    /// Stores a refused command's error in the handles that it would have written, so that commands which use
    /// them fail too.
    pub fn record_refusal(&mut self, targets: Targets, cause: &Error) {
        let cause = Arc::new(cause.clone());
        match targets {
            Targets::NewTensor(handle) if self.tensors.check_vacant(handle).is_ok() => {
                self.tensors.fail(handle, &cause, self.has_room_for_a_failure())
            }
            Targets::NewGraph(handle) if self.graphs.check_vacant(handle).is_ok() => {
                self.graphs.fail(handle, &cause, self.has_room_for_a_failure())
            }
            Targets::Output(handle) => self.tensors.fail(handle, &cause, self.has_room_for_a_failure()),
            Targets::Launch { graph, inputs, outputs } => {
                let kept = graph.and_then(|graph| self.graphs.find(graph));
                let (lost, spared) = kept.map(|kept| kept.overwritten_by_launch(&inputs)).unwrap_or_default();
                let lost =
                    Vec::from_iter(lost.into_iter().filter(|&handle| self.tensors.find(handle).is_some()));
                for handle in outputs.into_iter().chain(lost).filter(|handle| !spared.contains(handle)) {
                    self.tensors.fail(handle, &cause, self.has_room_for_a_failure());
                    self.settle();
                }
            }
            _ => {}
        }
    }

    /// Returns whether one more handle fits. Unlike `check_room`, this ends no lapsed lease just to record an error.
    fn has_room_for_a_failure(&self) -> bool {
        self.count() < self.limit && self.objects.allowance().has_room(1)
    }

    /// Stores the error of a command that failed as it ran in the handles that it wrote, unless a later
    /// command has written them since.
    pub fn record_failure(&mut self, place: &Place, written: &[Handle], cause: &Error) {
        let cause = Arc::new(cause.clone());
        for &handle in written {
            if self.tensors.find(handle).is_some_and(|resident| place.is_last_writer(&resident.hazards)) {
                self.tensors.fail(handle, &cause, false);
            }
        }
    }

    /// Returns what the handles name, or `None` if a tensor is not parked.
    pub fn contents(&self) -> Option<Contents> {
        let mut contents = Contents::default();
        for (handle, entry) in self.tensors.iter() {
            match entry {
                Ok(Resident { tensor, .. }) => match tensor.off_device()? {
                    Ok(values) => {
                        contents.tensors.push(SavedTensor { handle, spec: tensor.spec.clone(), values })
                    }
                    Err(cause) => contents.failed_tensors.push((handle, Arc::new(cause))),
                },
                Err(cause) => contents.failed_tensors.push((handle, cause.clone())),
            }
        }
        for (handle, entry) in self.graphs.iter() {
            match entry {
                Ok(kept) => contents.graphs.push(SavedGraph {
                    handle,
                    definition: kept.definition.clone(),
                    bindings: kept.bindings.clone(),
                    nodes: kept.footprint.nodes,
                }),
                Err(cause) => contents.failed_graphs.push((handle, cause.clone())),
            }
        }
        Some(contents)
    }

    /// Has the worker drop the graphs' cached plans, with their scratch.
    pub fn evict_plans(&self) {
        self.graphs.iter().flat_map(|(_, entry)| entry).for_each(|kept| kept.device.evict_plans());
    }

    /// Frees all tensors and graphs, and returns a summary of them for the lease's final error.
    pub fn clear(&mut self) -> String {
        let bytes = self.tensors.total();
        let tensors = self.tensors.take_all();
        let graphs = self.graphs.take_all();
        let summary = summary(tensors.len(), bytes, graphs.len());
        discard(graphs);
        self.prepared.clear();
        self.limit = 0;
        self.settle();
        summary
    }
}
