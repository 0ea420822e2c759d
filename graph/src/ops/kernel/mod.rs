//! A caller's own kernel as a node.

mod parameter;
mod signature;
mod term;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use parameter::{LaunchArgument, Linked, Parameter, ParameterKind};

use super::Inputs;
use super::attributes::{Attributes, required};
use super::signature::{MANY, Resolved, Row, Signature};
use crate::limits::MAX_KERNEL_BYTES;
use crate::{DType, Quoted, Result, Size, TensorSpec, refuse};
use term::{Reference, Term};

const DEFAULT_BLOCK: u64 = 256;
const MAX_BLOCK_THREADS: u64 = 1024;
const MAX_BLOCK: [u64; 3] = [1024, 1024, 64];
const MAX_GRID: [u64; 3] = [i32::MAX as u64, 65_535, 65_535];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Language {
    CudaCpp,
    Ptx,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelCode {
    pub language: Language,
    pub text: String,
    pub entry: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    pub code: Arc<KernelCode>,
    /// The server sets this once the code is compiled and loaded.
    pub linked: Option<Linked>,
    writes: Vec<usize>,
    arguments: Vec<Term>,
    dtype: Option<DType>,
    shape: Option<Vec<Term>>,
    block: Vec<Term>,
    grid: Grid,
    shared_bytes: Vec<Term>,
}

/// The size of a launch, in the unit that the caller gave it in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Grid {
    Blocks(Vec<Term>),
    Threads(Vec<Term>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct KernelLaunch {
    /// The id is `None` until the server has linked the graph.
    pub id: Option<u64>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub arguments: Vec<LaunchArgument>,
    /// The positions of the operands that the kernel overwrites.
    pub writes: Vec<usize>,
}

impl Kernel {
    fn parse(given: &mut Attributes) -> Result<Self> {
        let (language, text) = match (given.text("source")?, given.text("ptx")?) {
            (Some(text), None) => (Language::CudaCpp, text),
            (None, Some(text)) => (Language::Ptx, text),
            _ => refuse!(InvalidGraph, "a kernel needs either source, in CUDA C++, or ptx"),
        };
        if text.len() > MAX_KERNEL_BYTES {
            refuse!(
                LimitExceeded,
                "the kernel has {}, and the limit is {}; shorten it",
                Size(text.len() as u64),
                Size(MAX_KERNEL_BYTES as u64)
            );
        }
        let entry = required(given.text("entry")?, "entry")?;
        let is_name = |character: char| character.is_ascii_alphanumeric() || "_$:<>, ".contains(character);
        if entry.is_empty() || entry.len() > 4096 || !entry.chars().all(is_name) || text.contains('\0') {
            refuse!(
                InvalidKernel,
                "the entry {} must be a kernel's name, and the code must hold no NUL",
                Quoted(entry)
            );
        }
        let code = Arc::new(KernelCode { language, text: text.to_owned(), entry: entry.to_owned() });
        let dtype = given.dtype("dtype")?;
        let writes = given.ints("writes")?.unwrap_or_default();
        let mut terms = |name| {
            given
                .texts(name)?
                .map(|texts| texts.iter().map(|text| Term::parse(name, text)).collect::<Result<Vec<_>>>())
                .transpose()
        };
        let arguments = required(terms("arguments")?, "arguments")?;
        let main = if arguments.contains(&Term::Tensor(Reference::Result)) {
            Reference::Result
        } else {
            Reference::Input(0)
        };
        let grid = match (terms("grid")?, terms("threads")?) {
            (Some(_), Some(_)) => {
                refuse!(InvalidGraph, "grid and threads both say how large the launch is; keep one")
            }
            (Some(blocks), None) => Grid::Blocks(blocks),
            (None, threads) => Grid::Threads(threads.unwrap_or(vec![Term::Size(main)])),
        };
        Ok(Self {
            code,
            linked: None,
            writes: writes.into_iter().map(|position| position as usize).collect(),
            arguments,
            dtype,
            shape: terms("shape")?,
            block: terms("block")?.unwrap_or(vec![Term::Int(DEFAULT_BLOCK.into())]),
            grid,
            shared_bytes: terms("shared_bytes")?.unwrap_or_default(),
        })
    }

    pub(super) fn check_references(&self, inputs: usize) -> Result<()> {
        let (Grid::Blocks(grid) | Grid::Threads(grid)) = &self.grid;
        let terms =
            [&self.arguments, &self.block, grid, &self.shared_bytes].into_iter().chain(&self.shape).flatten();
        let borrowed = (self.has_result() && (self.dtype.is_none() || self.shape.is_none())).then_some(0);
        match terms
            .filter_map(Term::input)
            .chain(self.writes.iter().copied())
            .chain(borrowed)
            .find(|&position| position >= inputs)
        {
            Some(position) => refuse!(
                InvalidGraph,
                "the kernel needs input {position}, but has {inputs}; without dtype and shape, $out is like $0"
            ),
            None => Ok(()),
        }
    }

    fn has_result(&self) -> bool {
        self.arguments.contains(&Term::Tensor(Reference::Result))
    }

    fn launch(&self, inputs: &Inputs) -> Result<(TensorSpec, KernelLaunch)> {
        let inputs = inputs.specs();
        let result = self.result(&inputs)?;
        let extents = |name, terms: &[Term], limits: &[u64]| -> Result<[u64; 3]> {
            let mut extents = [1; 3];
            if terms.len() > limits.len() {
                refuse!(InvalidKernel, "{name} has {} numbers, and may have {}", terms.len(), limits.len());
            }
            for ((extent, term), limit) in extents.iter_mut().zip(terms).zip(limits) {
                *extent = term.extent(name, &inputs, Some(&result))?;
                if *extent > *limit {
                    refuse!(InvalidKernel, "{name} holds {extent}, where CUDA allows {limit}");
                }
            }
            Ok(extents)
        };
        let block = extents("block", &self.block, &MAX_BLOCK)?;
        if !(1..=MAX_BLOCK_THREADS).contains(&block.iter().product()) {
            refuse!(InvalidKernel, "the block {block:?} must have 1 to {MAX_BLOCK_THREADS} threads");
        }
        let grid = match &self.grid {
            Grid::Blocks(blocks) => extents("grid", blocks, &MAX_GRID)?,
            Grid::Threads(threads) => {
                let threads =
                    extents("threads", threads, &[0, 1, 2].map(|axis| MAX_GRID[axis] * block[axis]))?;
                [0, 1, 2].map(|axis| threads[axis].div_ceil(block[axis]))
            }
        };
        let shared_bytes = if self.shared_bytes.is_empty() {
            0
        } else {
            extents("shared_bytes", &self.shared_bytes, &[1 << 20])?[0]
        };
        let launch = KernelLaunch {
            id: self.linked.as_ref().map(|linked| linked.id),
            grid: grid.map(|extent| extent as u32),
            block: block.map(|extent| extent as u32),
            shared_bytes: shared_bytes as u32,
            arguments: self
                .linked
                .as_ref()
                .map(|linked| self.bind(linked, &inputs, &result))
                .transpose()?
                .unwrap_or_default(),
            writes: self.writes.clone(),
        };
        Ok((result, launch))
    }

    /// Returns the spec of the result, which is empty for a kernel that only writes state.
    fn result(&self, inputs: &[&TensorSpec]) -> Result<TensorSpec> {
        if !self.has_result() {
            return TensorSpec::new(DType::F32, [0]);
        }
        let shape = match &self.shape {
            Some(terms) => {
                terms.iter().map(|term| term.extent("shape", inputs, None)).collect::<Result<_>>()?
            }
            None => inputs[0].shape().to_vec(),
        };
        TensorSpec::new(self.dtype.unwrap_or_else(|| inputs[0].dtype()), shape)
    }
}

impl Signature for Box<Kernel> {
    type Work = Box<KernelLaunch>;

    const ROWS: &[Row<Self>] = &[("Kernel", 0..=MANY, |given| Kernel::parse(given).map(Box::new))];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let (result, launch) = self.launch(inputs)?;
        Ok((result, Resolved::Computed(Box::new(launch))))
    }

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        if self.has_result() { self.dtype.unwrap_or_else(|| inputs[0]) } else { DType::F32 }
    }

    fn written_inputs(&self) -> &[usize] {
        &self.writes
    }
}
