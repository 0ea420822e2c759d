//! A launch of one of our own kernels, with all that is known of it before its buffers are.

use std::sync::Arc;

use ring::digest::{Context, SHA256};
use telegpu_compiler::ir::{Place, ScalarId};
use telegpu_compiler::{Bindings, Buffer};
use telegpu_graph::{Result, refuse};

use crate::driver::DeviceBuffer;

pub type Digest = [u8; 32];

/// The CUDA C++ of one kernel, whose entry is written as `KERNEL`.
#[derive(Debug, PartialEq)]
pub struct Source {
    pub name: String,
    /// Two sources with the same digest are the same kernel, within one build of telegpu.
    pub digest: Digest,
    constants: String,
    headers: Vec<&'static str>,
    text: String,
}

/// The launches that carry out one step, in their order.
#[derive(Clone, Default, PartialEq)]
pub struct Launches {
    pub launches: Vec<Launch>,
    pub workspace_bytes: u64,
}

#[derive(Clone, PartialEq)]
pub struct Launch {
    pub source: Arc<Source>,
    pub grid: [u32; 2],
    pub threads: u32,
    /// The shared memory that a block gets beside what the kernel declares.
    pub shared_bytes: u32,
    pub arguments: Arguments,
}

/// The bytes of a C struct, which is a kernel's only parameter.
#[derive(Clone, Default, PartialEq)]
pub struct Arguments {
    bytes: Vec<u8>,
    /// The fields of 8 bytes that each launch fills in, by their offsets.
    bound: Vec<(usize, Binding)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    /// The address of a place, plus that many bytes.
    Address(Place, i64),
    /// One of the launch's scalars, as an f64.
    Scalar(ScalarId),
    /// The address at which a failed check is reported.
    Status,
}

impl Source {
    pub fn new(kind: &str, constants: String, headers: Vec<&'static str>, text: String) -> Arc<Self> {
        // The headers follow from the text, so they need not be hashed for every loop.
        let digest = digest(&[constants.as_bytes(), text.as_bytes()]);
        Arc::new(Self {
            name: format!("{kind}_{}", hex::encode(&digest[..4])),
            digest,
            constants,
            headers,
            text,
        })
    }

    /// Returns what is particular to this kernel, without the headers that all of them share.
    pub fn own_text(&self) -> String {
        format!("{}\n{}", self.constants, self.text.replace("KERNEL", &self.name))
    }

    pub fn whole_text(&self) -> String {
        format!("#define KERNEL {}\n{}{}{}", self.name, self.constants, self.headers.concat(), self.text)
    }

    pub fn has_dynamic_shared_memory(&self) -> bool {
        self.headers.iter().any(|header| header.contains("extern __shared__"))
    }

    pub fn host_bytes(&self) -> usize {
        size_of::<Self>() + self.constants.len() + self.text.len()
    }
}

pub fn digest(parts: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    parts.iter().for_each(|part| context.update(part));
    context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
}

impl Launch {
    pub fn host_bytes(&self) -> usize {
        size_of::<Self>()
            + self.arguments.bytes.capacity()
            + self.arguments.bound.capacity() * size_of::<(usize, Binding)>()
    }
}

impl Arguments {
    /// Lays out the addresses of some places, and then some numbers.
    pub fn of(places: &[Place], numbers: &[u64]) -> Self {
        let mut arguments = Self::default();
        places.iter().for_each(|&place| _ = arguments.push_bound(Binding::Address(place, 0)));
        numbers.iter().for_each(|number| _ = arguments.push(&number.to_le_bytes()));
        arguments
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Adds a field, which is aligned to its size, and returns its offset.
    pub fn push(&mut self, field: &[u8]) -> usize {
        let offset = self.bytes.len().next_multiple_of(field.len());
        self.bytes.resize(offset, 0);
        self.bytes.extend(field);
        offset
    }

    pub fn push_bound(&mut self, binding: Binding) -> usize {
        let offset = self.push(&[0; 8]);
        self.bound.push((offset, binding));
        offset
    }

    pub fn overwrite(&mut self, offset: usize, field: &[u8]) {
        self.bytes[offset..][..field.len()].copy_from_slice(field);
    }

    /// Adds another struct as a field.
    pub fn append(&mut self, other: &Self) {
        let start = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(start, 0);
        self.bytes.extend(&other.bytes);
        self.bound.extend(other.bound.iter().map(|&(offset, binding)| (start + offset, binding)));
    }

    /// Returns the struct as words. `workspace` is the address of the task's share of the workspace.
    pub fn bind(&self, bindings: &Bindings<DeviceBuffer>, workspace: u64) -> Result<Vec<u64>> {
        let mut words = vec![0_u64; self.bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..self.bytes.len()].copy_from_slice(&self.bytes);
        for &(offset, binding) in &self.bound {
            words[offset / 8] = match (binding, bindings.scratch.last()) {
                (Binding::Address(Place::Workspace, bytes), _) => workspace.wrapping_add_signed(bytes),
                (Binding::Address(place, bytes), _) => {
                    bindings.buffer(place).address().wrapping_add_signed(bytes)
                }
                (Binding::Scalar(id), _) => bindings.scalars[id].to_bits(),
                (Binding::Status, Some(status)) => status.address(),
                (Binding::Status, None) => refuse!(Internal, "a plan with checks has no status"),
            };
        }
        Ok(words)
    }
}
