//! Compiles a caller's CUDA C++, in a process of its own that needs no GPU.

mod nvrtc;
mod sandbox;
mod signature;

use serde::{Deserialize, Serialize};
use telegpu_graph::device::{CompiledKernel, KernelImage};
use telegpu_graph::ops::{KernelCode, Language};
use telegpu_graph::{Reason, Result};

use crate::libraries::Selection;

pub use nvrtc::CompilerFacts;
pub(crate) use nvrtc::{Nvrtc, describe};
pub use signature::demangle;

#[derive(Serialize, Deserialize)]
pub struct CompileRequest {
    pub code: KernelCode,
    /// The card's compute capability, such as 90.
    pub architecture: i32,
    pub libraries: Selection,
    pub memory_bytes: u64,
    pub seconds: u64,
}

/// Compiles a kernel. This gives up the process's access to files for good, so call it only in one that exits
/// afterwards.
pub fn compile(request: &CompileRequest) -> Result<CompiledKernel> {
    let code = &request.code;
    if code.language == Language::Ptx {
        let image = KernelImage { bytes: code.text.clone().into_bytes(), symbol: code.entry.clone() };
        return Ok(CompiledKernel { parameters: signature::of_ptx(&code.text, &code.entry)?, image });
    }
    let compiler = Nvrtc::load(&request.libraries, request.architecture)?;
    sandbox::enter(request.memory_bytes, request.seconds).map_err(|error| {
        Reason::Unsupported.error(format!("the compiler cannot be confined on this server: {error}"))
    })?;

    // The mangled name of a template that takes the kernel's type spells out its parameters.
    let probe = format!("telegpu_probe<decltype(&{})>", code.entry);
    let source =
        format!("template <typename Kernel> __global__ void telegpu_probe() {{}}\n#line 1\n{}\n", code.text);
    let (bytes, [symbol, probe]) = compiler.compile(&source, [&code.entry, &probe])?;
    Ok(CompiledKernel {
        parameters: signature::of_probe(&demangle(&probe))?,
        image: KernelImage { bytes, symbol },
    })
}
