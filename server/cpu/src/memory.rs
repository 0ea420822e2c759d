//! Host memory in the role of device memory.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use telegpu_compiler::ir::{Place, ScalarId, Task};
use telegpu_compiler::{Bindings, Buffer, Charge};
use telegpu_graph::{DType, Domain, Reason, Result};

/// Words, so that every element type is aligned.
pub struct Memory(RwLock<Vec<u64>>);

impl Memory {
    /// Recursive, since one step may read a buffer as two operands.
    pub fn read<T: Pod>(&self) -> MappedRwLockReadGuard<'_, [T]> {
        RwLockReadGuard::map(self.0.read_recursive(), |words| bytemuck::cast_slice(words))
    }

    pub fn write<T: Pod>(&self) -> MappedRwLockWriteGuard<'_, [T]> {
        RwLockWriteGuard::map(self.0.write(), |words| bytemuck::cast_slice_mut(words))
    }
}

pub struct CpuBuffer {
    memory: Arc<Memory>,
    _charge: Charge,
}

impl CpuBuffer {
    pub(super) fn new(charge: Charge) -> Option<Self> {
        let words = bytemuck::try_zeroed_vec(charge.bytes().div_ceil(8) as usize).ok()?;
        Some(Self { memory: Arc::new(Memory(RwLock::new(words))), _charge: charge })
    }

    pub(super) fn memory(&self) -> Arc<Memory> {
        self.memory.clone()
    }
}

impl Buffer for CpuBuffer {
    fn address(&self) -> u64 {
        Arc::as_ptr(&self.memory).addr() as u64
    }
}

/// Bindings as an instance holds them. Like a CUDA graph's addresses, they keep no buffer alive.
#[derive(Default)]
pub struct CapturedBindings {
    buffers: HashMap<Place, Weak<Memory>>,
    scalars: HashMap<ScalarId, f64>,
}

impl CapturedBindings {
    /// Takes only what these tasks use, so that running a plan's tasks one at a time stays linear.
    pub fn new(tasks: &[Task], bindings: &Bindings<CpuBuffer>) -> Self {
        let mut captured = Self::default();
        for Task { step, .. } in tasks {
            for (place, _) in step.places() {
                captured.buffers.insert(place, Arc::downgrade(&bindings.buffer(place).memory));
            }
            captured.scalars.extend(step.scalars().into_iter().map(|id| (id, bindings.scalars[id])));
        }
        captured
    }

    pub fn memory(&self, place: Place) -> Result<Arc<Memory>> {
        let memory = self.buffers.get(&place).and_then(Weak::upgrade);
        memory.ok_or_else(|| Reason::Internal.error(format!("{place:?} was freed while a launch used it")))
    }

    /// A scalar at the precision that operands of `dtype` compute in.
    pub fn scalar(&self, id: ScalarId, dtype: DType) -> f64 {
        let scalar = self.scalars[&id];
        if dtype.domain() == Domain::F32 { f64::from(scalar as f32) } else { scalar }
    }
}

/// The machine's memory, or its container's share of it.
pub fn machine_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits =
        limits.into_iter().filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}
