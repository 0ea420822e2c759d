//! What a lease's handles name, as of the latest command that was admitted.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use telegpu_graph::{Error, GraphDef, Result, Size, refuse};
use telegpu_proto::command::{Handle, Operand, Targets};

use super::order::{Place, Users};
use crate::config::Limits;
use crate::scheduler::{DeviceGraph, DeviceTensor};
use crate::users::{Share, User};

const FULL_GRAPHS_PER_LEASE: usize = 4;

pub struct Handles {
    pub tensors: Table<Resident>,
    pub graphs: Table<KeptGraph>,
    /// Stands for the device's memory: every command joins its users.
    pub memory: Users,
    limit: usize,
    /// Of the user's quotas.
    objects: Share,
    nodes: Share,
}

pub struct KeptGraph {
    pub device: Arc<DeviceGraph>,
    pub definition: Arc<GraphDef>,
    pub bindings: HashMap<String, Handle>,
    /// Against the lease's limit on nodes.
    pub weight: usize,
    /// Launches read it, and edits write it.
    pub users: Users,
}

impl KeptGraph {
    /// The bound inputs, and then the given ones, which take their place.
    pub fn with_bindings(
        &self,
        given: impl IntoIterator<Item = (String, Operand)>,
    ) -> impl Iterator<Item = (Cow<'_, str>, Operand)> {
        let bound = self.bindings.iter().map(|(name, &tensor)| (name.into(), Operand::Resident(tensor)));
        bound.chain(given.into_iter().map(|(name, operand)| (name.into(), operand)))
    }
}

pub struct Resident {
    pub tensor: Arc<DeviceTensor>,
    pub users: Users,
}

/// A handle whose last writer failed holds that failure, until it is freed or written again.
pub struct Table<T> {
    kind: &'static str,
    entries: foldhash::HashMap<Handle, Result<T>>,
}

impl<T> Table<T> {
    fn new(kind: &'static str) -> Self {
        Self { kind, entries: Default::default() }
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        match self.entries.get_mut(&handle) {
            Some(entry) => entry.as_mut().map_err(|cause| cause.inherited()),
            None => Err(not_found(self.kind, handle)),
        }
    }

    pub fn check_vacant(&self, handle: Handle) -> Result<()> {
        if let Some(Ok(_)) = self.entries.get(&handle) {
            refuse!(
                HandleInUse,
                "the handle {handle} already names a {}; free it, or pick another",
                self.kind
            );
        }
        Ok(())
    }

    pub fn insert(&mut self, handle: Handle, value: T) {
        self.entries.insert(handle, Ok(value));
    }

    pub fn free(&mut self, handle: Handle) -> Result<()> {
        self.entries.remove(&handle).map(drop).ok_or_else(|| not_found(self.kind, handle))
    }

    /// Marks the handle as failed. One that is new is only added if there is room.
    fn fail(&mut self, handle: Handle, cause: &Error, has_room: bool) {
        if has_room || self.entries.contains_key(&handle) {
            self.entries.insert(handle, Err(cause.clone()));
        }
    }

    pub fn count_new(&self, handles: impl IntoIterator<Item = Handle>) -> usize {
        handles.into_iter().filter(|handle| !self.entries.contains_key(handle)).count()
    }
}

fn not_found(kind: &str, handle: Handle) -> Error {
    let problem =
        format!("this lease has no {kind} with the handle {handle}; it was freed, or never created");
    telegpu_graph::Reason::HandleNotFound.error(problem)
}

impl Handles {
    pub fn new(limit: usize, user: &User) -> Self {
        Self {
            tensors: Table::new("tensor"),
            graphs: Table::new("graph"),
            memory: Users::default(),
            limit,
            objects: user.quotas.objects.count(0),
            nodes: user.quotas.nodes.count(0),
        }
    }

    /// Brings the user's totals up to date, after a command. Summing nodes takes a walk over every graph.
    pub fn settle(&mut self, changed_graphs: bool) {
        self.objects.resize(self.count() as u64);
        if changed_graphs {
            self.nodes.resize(self.node_count() as u64);
        }
    }

    fn count(&self) -> usize {
        self.tensors.entries.len() + self.graphs.entries.len()
    }

    fn node_count(&self) -> usize {
        self.graphs.entries.values().flatten().map(|graph| graph.weight).sum()
    }

    pub fn tensor_sizes(&self) -> impl Iterator<Item = u64> {
        self.tensors.entries.values().flatten().map(|resident| resident.tensor.spec.bytes())
    }

    pub fn check_room(&self, new_handles: usize) -> Result<()> {
        if !self.objects.allowance().has_room(new_handles as u64) {
            refuse!(
                LimitExceeded,
                "you may have {} tensors and graphs in all your leases; free some",
                self.objects.allowance().limit()
            );
        }
        if self.count() + new_handles > self.limit {
            refuse!(
                LimitExceeded,
                "a lease may have {} handles (--max-handles); free some tensors or graphs",
                self.limit
            );
        }
        Ok(())
    }

    /// Graphs take host memory in both processes, by the node.
    pub fn check_node_room(&self, new_nodes: usize, limits: &Limits) -> Result<()> {
        if !self.nodes.allowance().has_room(new_nodes as u64) {
            refuse!(
                LimitExceeded,
                "the graphs of all your leases may have {} nodes together; free some",
                self.nodes.allowance().limit()
            );
        }
        let held = self.node_count();
        let limit = limits.max_nodes.get().saturating_mul(FULL_GRAPHS_PER_LEASE);
        if held + new_nodes > limit {
            refuse!(
                LimitExceeded,
                "a lease's graphs may have {limit} nodes together, and these have {held}; free some"
            );
        }
        Ok(())
    }

    /// Makes a refused command fail the commands that count on it.
    pub fn record_refusal(&mut self, targets: Targets, cause: &Error) {
        let has_room = self.check_room(1).is_ok();
        match targets {
            Targets::NewTensor(handle) if self.tensors.check_vacant(handle).is_ok() => {
                self.tensors.fail(handle, cause, has_room)
            }
            Targets::NewGraph(handle) if self.graphs.check_vacant(handle).is_ok() => {
                self.graphs.fail(handle, cause, has_room)
            }
            Targets::Outputs(handles) => {
                for handle in handles {
                    self.tensors.fail(handle, cause, self.check_room(1).is_ok());
                }
            }
            _ => {}
        }
    }

    /// The same for a command that failed as it ran, unless a later one has written the handle since.
    pub fn record_failure(&mut self, place: &Place, written: &[Handle], cause: &Error) {
        for &handle in written {
            if self.tensors.get(handle).is_ok_and(|resident| place.is_last_writer(&resident.users)) {
                self.tensors.fail(handle, cause, false);
            }
        }
    }

    /// Frees everything, and says what that was.
    pub fn clear(&mut self) -> String {
        let sizes = Vec::from_iter(self.tensor_sizes());
        let graphs = std::mem::replace(&mut self.graphs, Table::new("graph"));
        (self.tensors, self.limit) = (Table::new("tensor"), 0);
        self.settle(true);
        let counted = |count: usize, kind| format!("{count} {kind}{}", if count == 1 { "" } else { "s" });
        let graphs = counted(graphs.entries.values().flatten().count(), "graph");
        format!("{} ({}) and {graphs}", counted(sizes.len(), "tensor"), Size(sizes.iter().sum()))
    }
}
