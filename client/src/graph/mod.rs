//! Graphs on the server.

mod edit;
mod inspect;
mod launch;
mod prepared;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_graph::{GraphDef, Known, Result, TensorSpec};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{CreateGraphRequest, FreeGraphRequest};

pub use edit::Editor;
pub use inspect::Inspector;
pub use launch::{Launch, Outputs};

use crate::Tensor;
use crate::commands::{Purpose, Ticket};
use crate::lease::Lease;
use prepared::PreparedLaunches;

/// Writes a graph as expressions, whose inputs may be bound to tensors on the device.
pub type GraphBuilder = telegpu_graph::GraphBuilder<Tensor>;

/// A graph on the server. It is freed when its last clone is dropped; queued launches still run.
#[derive(Clone)]
pub struct Graph(Arc<RemoteGraph>);

struct RemoteGraph {
    lease: Arc<Lease>,
    handle: u64,
    origin: Ticket,
    /// The graph's latest version. The lock is held while a command is submitted, so that each is checked
    /// against the version that the server will have.
    version: Mutex<Arc<Version>>,
}

/// The graph as it stands after one particular edit.
struct Version {
    definition: GraphDef,
    checked: telegpu_graph::Graph,
    /// The tensors that are bound to inputs. Holding them here keeps them on the device.
    bindings: HashMap<String, Tensor>,
    latest_shapes: Mutex<Option<Shapes>>,
    prepared: Mutex<PreparedLaunches>,
}

/// The shapes of a launch's inputs, and of the outputs that follow from them.
type Shapes = (Vec<Known>, Arc<[TensorSpec]>);

impl Version {
    fn check(definition: GraphDef, bindings: HashMap<String, Tensor>) -> Result<Arc<Self>> {
        let checked = telegpu_graph::Graph::check(&definition)?;
        let bound = checked.arrange_some_inputs(&bindings)?;
        checked.check_fit(
            bound.iter().enumerate().filter_map(|(input, tensor)| Some((input, (*tensor)?.spec()))),
        )?;
        Ok(Arc::new(Self {
            definition,
            checked,
            bindings,
            latest_shapes: Mutex::default(),
            prepared: Mutex::default(),
        }))
    }

    fn output_specs(&self, inputs: Vec<Known>) -> Result<Arc<[TensorSpec]>> {
        let mut latest = self.latest_shapes.lock();
        if let Some((_, outputs)) = latest.as_ref().filter(|(known, _)| *known == inputs) {
            return Ok(outputs.clone());
        }
        let concrete =
            self.checked.concretize(&inputs).map_err(|error| self.checked.explain_length(&inputs, error))?;
        let outputs = concrete.output_specs(&self.checked);
        Ok(latest.insert((inputs, outputs.into())).1.clone())
    }
}

fn handles(lease: &Arc<Lease>, tensors: &HashMap<String, Tensor>) -> Result<HashMap<String, u64>> {
    tensors.iter().map(|(name, tensor)| Ok((name.clone(), tensor.handle_in(lease)?))).collect()
}

impl Graph {
    pub(crate) fn create(
        lease: Arc<Lease>,
        definition: GraphDef,
        bindings: HashMap<String, Tensor>,
    ) -> Result<Self> {
        let version = Version::check(definition, bindings)?;
        let handle = lease.new_handle();
        let graph = Some((&version.definition).into());
        let bindings = handles(&lease, &version.bindings)?;
        let create = Kind::CreateGraph(CreateGraphRequest { handle, graph, bindings, ..Default::default() });
        lease.commands.check_room(create.encoded_len() as u64)?;
        let origin = lease.commands.submit(create, Purpose::Lasting)?;
        Ok(Self(Arc::new(RemoteGraph { lease, handle, origin, version: Mutex::new(version) })))
    }

    /// Waits until the server has taken the graph and compiled its kernels, and returns its error, if any.
    pub async fn ready(&self) -> Result<()> {
        self.0.lease.within(self.0.origin.wait()).await.map(drop)
    }

    /// Returns the graph's definition, as of the latest edit.
    pub fn definition(&self) -> GraphDef {
        self.0.version.lock().definition.clone()
    }

    /// Returns the names of the inputs that a launch updates in place, as of the latest edit.
    pub fn states(&self) -> Vec<String> {
        let checked = &self.0.version.lock().checked;
        checked.states().iter().map(|&state| checked.name(state).to_owned()).collect()
    }

    /// Starts to put together a launch.
    pub fn launch(&self) -> Launch {
        Launch::new(self.clone())
    }

    /// Changes the graph, for every clone. Launches that were queued earlier run the old one.
    pub fn edit(&self) -> Editor {
        Editor::new(self.clone())
    }

    /// Describes the graph as written, and the CUDA graph that really runs.
    pub fn inspect(&self) -> Inspector {
        Inspector::new(self.clone())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.0.version.lock().definition.nodes.len();
        f.debug_struct("Graph").field("nodes", &nodes).field("device", &self.0.lease.terms.device).finish()
    }
}

impl Drop for RemoteGraph {
    fn drop(&mut self) {
        let free = Kind::FreeGraph(FreeGraphRequest { handle: self.handle, ..Default::default() });
        // This fails only if the lease has ended, and the graph with it.
        drop(self.lease.commands.submit(free, Purpose::FreeGraph));
    }
}
