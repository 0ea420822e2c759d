//! Moves blocks to and from the buffers of a loop, which several threads share.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard};
use telegpu_compiler::ir::{Access, Loop, Place};
use telegpu_graph::{DType, Element, Result, bf16, f16};

use super::block::{Block, cast};
use crate::memory::{CapturedBindings, Memory};

/// The memory behind each place of a loop, and whether the loop writes it.
pub struct Memories(Vec<(Place, Arc<Memory>, bool)>);

/// The locks on those memories, for as long as the loop runs.
pub struct Locks<'a> {
    buffers: Vec<(Place, Buffer<'a>)>,
    _reading: Vec<MappedRwLockReadGuard<'a, [u8]>>,
    _writing: Vec<MappedRwLockWriteGuard<'a, [u8]>>,
}

#[derive(Clone, Copy)]
pub struct Buffer<'a> {
    start: *mut u8,
    bytes: usize,
    is_writable: bool,
    lock: PhantomData<&'a ()>,
}

// SAFETY: The memory is locked, and no point of a loop touches an element that another point writes.
unsafe impl Sync for Buffer<'_> {}

/// The positions of a block's elements: `first`, `first + stride`, and so on.
#[derive(Clone, Copy)]
pub struct Walk {
    pub first: i64,
    pub stride: i64,
    pub length: usize,
}

impl Walk {
    pub fn at(&self, point: usize) -> i64 {
        self.first.wrapping_add(self.stride.wrapping_mul(point as i64))
    }
}

impl Memories {
    pub fn of(code: &Loop, bindings: &CapturedBindings) -> Result<Self> {
        let written = code.stores.iter().map(|store| (store.access.place, true));
        let places = written.chain(code.loads().map(|load| (load.access.place, false)));
        let memories = places.map(|(place, is_written)| Ok((place, bindings.memory(place)?, is_written)));
        memories.collect::<Result<_>>().map(Self)
    }

    /// The written ones come first, so one that is also read is locked once, for writing.
    pub fn lock(&self) -> Locks<'_> {
        let mut locks = Locks { buffers: Vec::new(), _reading: Vec::new(), _writing: Vec::new() };
        for (position, (place, memory, is_writable)) in self.0.iter().enumerate() {
            let buffer = |start, bytes| Buffer { start, bytes, is_writable: *is_writable, lock: PhantomData };
            let buffer = match self.0[..position].iter().position(|(_, other, _)| Arc::ptr_eq(other, memory))
            {
                Some(same) => locks.buffers[same].1,
                None if *is_writable => {
                    let mut guard = memory.write::<u8>();
                    let buffer = buffer(guard.as_mut_ptr(), guard.len());
                    locks._writing.push(guard);
                    buffer
                }
                None => {
                    let guard = memory.read::<u8>();
                    let buffer = buffer(guard.as_ptr().cast_mut(), guard.len());
                    locks._reading.push(guard);
                    buffer
                }
            };
            locks.buffers.push((*place, buffer));
        }
        locks
    }
}

impl Locks<'_> {
    pub fn buffers(&self) -> &[(Place, Buffer<'_>)] {
        &self.buffers
    }
}

/// Evaluates `$body` with `$T` standing for the stored type, and `$values` for the block's numbers. fp8 moves as bits.
macro_rules! by_stored_type {
    ($dtype:expr, $block:expr, $T:ident, $values:ident => $body:expr) => {
        match ($dtype, $block) {
            (DType::F32, Block::F32($values)) => {
                type $T = f32;
                $body
            }
            (DType::F16, Block::F32($values)) => {
                type $T = f16;
                $body
            }
            (DType::BF16, Block::F32($values)) => {
                type $T = bf16;
                $body
            }
            (DType::F64, Block::F64($values)) => {
                type $T = f64;
                $body
            }
            (DType::I64, Block::Int($values)) => {
                type $T = i64;
                $body
            }
            (DType::I32, Block::Int($values)) => {
                type $T = i32;
                $body
            }
            (DType::I16, Block::Int($values)) => {
                type $T = i16;
                $body
            }
            (DType::U8, Block::Int($values)) => {
                type $T = u8;
                $body
            }
            (DType::U16, Block::Int($values)) => {
                type $T = u16;
                $body
            }
            (DType::U32, Block::Int($values)) => {
                type $T = u32;
                $body
            }
            (DType::U64, Block::U64($values)) => {
                type $T = u64;
                $body
            }
            (DType::Bool, Block::Int($values)) => {
                type $T = telegpu_graph::Bool;
                $body
            }
            (DType::I8 | DType::F8E4M3 | DType::F8E5M2, Block::Int($values)) => {
                type $T = i8;
                $body
            }
            _ => unreachable!("a value is held in the kind of number that its buffer has"),
        }
    };
}

impl Buffer<'_> {
    pub fn find<'a>(buffers: &[(Place, Buffer<'a>)], access: &Access) -> Buffer<'a> {
        let found = buffers.iter().find(|(place, _)| *place == access.place);
        found.expect("every place of the loop was locked").1
    }

    pub fn load(&self, dtype: DType, walk: Walk, block: &mut Block) {
        by_stored_type!(dtype, block, T, values => self.load_as::<T, _>(walk, &mut values[..walk.length]))
    }

    /// Loads each point from a position of its own, or gives it 0.
    pub fn load_each(
        &self,
        dtype: DType,
        length: usize,
        position: &dyn Fn(usize) -> Option<i64>,
        block: &mut Block,
    ) {
        by_stored_type!(dtype, block, T, values => {
            values[..length].fill(cast(0_i64));
            for (point, first) in (0..length).filter_map(|point| Some((point, position(point)?))) {
                self.load_as::<T, _>(Walk { first, stride: 0, length: 1 }, &mut values[point..=point]);
            }
        })
    }

    pub fn store(&self, dtype: DType, walk: Walk, block: &Block) {
        by_stored_type!(dtype, block, T, values => self.store_as::<T, _>(walk, &values[..walk.length]))
    }

    fn load_as<T: Element, Held: Element>(&self, walk: Walk, values: &mut [Held]) {
        let first = self.checked::<T>(walk);
        // SAFETY: The whole walk lies in the buffer, whose words align every type.
        let read = |distance: isize| cast(unsafe { first.offset(distance).read() });
        match walk.stride as isize {
            0 => values.fill(read(0)),
            1 => values.iter_mut().enumerate().for_each(|(point, value)| *value = read(point as isize)),
            stride => values.iter_mut().zip(0..).for_each(|(value, point)| *value = read(point * stride)),
        }
    }

    fn store_as<T: Element, Held: Element>(&self, walk: Walk, values: &[Held]) {
        assert!(self.is_writable);
        let first = self.checked::<T>(walk);
        // SAFETY: The whole walk lies in the buffer, which is locked for writing.
        let write = |distance: isize, value: Held| unsafe { first.offset(distance).write(cast(value)) };
        match walk.stride as isize {
            1 => values.iter().enumerate().for_each(|(point, &value)| write(point as isize, value)),
            stride => values.iter().zip(0..).for_each(|(&value, point)| write(point * stride, value)),
        }
    }

    /// Returns the address of a walk's first element, and panics unless all of the walk lies in the buffer.
    fn checked<T>(&self, walk: Walk) -> *mut T {
        let last = i128::from(walk.first) + i128::from(walk.stride) * (walk.length as i128 - 1);
        let elements = 0..(self.bytes / size_of::<T>()) as i128;
        assert!(elements.contains(&walk.first.into()) && elements.contains(&last), "a loop left its buffer");
        self.start.cast::<T>().wrapping_add(walk.first as usize)
    }
}
