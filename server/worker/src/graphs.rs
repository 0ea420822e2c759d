//! The graphs that the front has defined.

use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use telegpu_graph::{Graph, Node, Result, refuse};
use telegpu_ipc::SentGraph;
use telegpu_ipc::messages::{GraphId, ProgramId};

use crate::key::Key;

pub struct Graphs {
    pub by_id: HashMap<GraphId, Arc<SentGraph>>,
    max_steps: usize,
    /// Freeing a large graph takes milliseconds, so another thread does it.
    forgotten: mpsc::Sender<Arc<SentGraph>>,
}

/// The graph that a plan is to be made of.
pub struct Source {
    graph: Arc<SentGraph>,
    max_steps: usize,
}

impl Graphs {
    pub fn new(max_steps: usize) -> Self {
        let (forgotten, to_free) = mpsc::channel();
        std::thread::spawn(move || to_free.into_iter().for_each(drop));
        Self { by_id: HashMap::default(), max_steps, forgotten }
    }

    pub fn forget(&mut self, id: GraphId) {
        if let Some(graph) = self.by_id.remove(&id) {
            drop(self.forgotten.send(graph));
        }
    }

    pub fn get(&self, id: GraphId) -> Result<Arc<SentGraph>> {
        match self.by_id.get(&id) {
            Some(graph) => Ok(graph.clone()),
            None => refuse!(Internal, "the worker has no {id:?}"),
        }
    }

    pub fn source(&self, program: ProgramId, key: &Key) -> Result<Source> {
        let graph = match program {
            ProgramId::Gemm(gemm) => {
                let operands = Vec::from_iter(key.inputs.iter().map(|input| input.spec.clone()));
                Arc::new(Graph::of_gemm(gemm, &operands).into())
            }
            ProgramId::Graph(id) => self.get(id)?,
        };
        Ok(Source { graph, max_steps: self.max_steps })
    }
}

impl Source {
    /// Fails if the graph is too large to plan.
    pub fn graph(&self) -> Result<&Graph> {
        let graph = self.graph.decoded()?;
        let steps: usize = graph.nodes().iter().map(Node::steps).sum();
        if steps > self.max_steps {
            refuse!(
                LimitExceeded,
                "the graph has {steps} steps, with one for each input of a Concat, and the limit is {} (it follows --max-nodes); split it into several",
                self.max_steps
            );
        }
        Ok(graph)
    }
}
