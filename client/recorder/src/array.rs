//! Arrays, and the memory that they share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use telegpu_client::Tensor;
use telegpu_graph::{Error, HostTensor, Reason, Result, TensorSpec, refuse};

use crate::layout::Layout;

/// A view of a storage on the device. A clone is the same view.
#[derive(Clone)]
pub struct Array {
    pub(crate) storage: Arc<Storage>,
    pub(crate) layout: Layout,
}

/// The input of an operation. Values on the host must not change afterwards.
#[derive(Clone)]
pub enum Operand {
    Array(Array),
    Host(HostTensor),
}

/// A storage that no array refers to any longer need not be computed. So launches hold only its [`Memory`].
pub(crate) struct Storage {
    pub spec: TensorSpec,
    pub memory: Arc<Memory>,
    /// The number of the recorder that it belongs to.
    pub owner: u64,
    /// Whether a function's tape made it, so that it has no values until that tape is launched.
    pub is_traced: bool,
}

#[derive(Default)]
pub(crate) struct Memory {
    /// It is empty until the launch that computes it has been queued.
    contents: Mutex<Option<Result<Tensor>>>,
    /// Whether its values came from the host, and no tape has written them since.
    is_as_uploaded: AtomicBool,
}

impl Array {
    pub(crate) fn new(spec: TensorSpec, owner: u64, is_traced: bool) -> Self {
        let layout = Layout::dense(spec.clone());
        Self { storage: Arc::new(Storage { spec, memory: Arc::default(), owner, is_traced }), layout }
    }

    pub(crate) fn of(storage: Arc<Storage>) -> Self {
        Self { layout: Layout::dense(storage.spec.clone()), storage }
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.layout.spec
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Gives another view of the same storage. `layout` must have been made from this array's.
    pub fn view(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), layout }
    }

    /// Whether the array is all of its storage, in that storage's own shape.
    pub fn is_whole(&self) -> bool {
        self.layout.spec == self.storage.spec && self.layout.is_dense()
    }

    /// Whether a function's tape made it, and has not been launched.
    pub fn awaits_function(&self) -> bool {
        self.storage.is_traced && self.storage.memory.contents().is_none()
    }

    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self.layout == other.layout
    }

    pub(crate) fn check_owner(&self, owner: u64) -> Result<()> {
        if self.storage.owner != owner {
            let spec = self.spec();
            refuse!(
                HandleNotFound,
                "the {spec} tensor belongs to another lease; upload it through this client"
            );
        }
        Ok(())
    }

    pub fn check_writable(&self) -> Result<()> {
        if self.layout.repeats_elements() {
            refuse!(
                InvalidRequest,
                "a broadcast tensor repeats its elements, and is read-only; write to a copy"
            );
        }
        Ok(())
    }
}

impl Operand {
    pub fn spec(&self) -> &TensorSpec {
        match self {
            Operand::Array(array) => array.spec(),
            Operand::Host(values) => values.spec(),
        }
    }
}

impl Memory {
    pub fn set(&self, contents: Result<Tensor>) {
        *self.contents.lock() = Some(contents);
    }

    pub fn contents(&self) -> Option<Result<Tensor>> {
        self.contents.lock().clone()
    }

    pub fn is_as_uploaded(&self) -> bool {
        self.is_as_uploaded.load(Relaxed)
    }

    pub fn set_as_uploaded(&self, is_so: bool) {
        self.is_as_uploaded.store(is_so, Relaxed);
    }

    pub fn tensor(&self) -> Result<Tensor> {
        self.contents().unwrap_or_else(|| Err(has_no_values()))
    }

    pub fn address(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }
}

pub(crate) fn has_no_values() -> Error {
    Reason::InvalidGraph
        .error("this tensor was made inside a graph function whose graph has not run, so it has no values")
}
