//! Compiles a caller's CUDA C++, in a process of its own that needs no GPU.

mod nvrtc;
mod sandbox;
mod signature;

use serde::{Deserialize, Serialize};
use telegpu_compute::KernelImage;
use telegpu_graph::ops::{KernelCode, Language, Parameter};
use telegpu_graph::{Reason, Result};

pub(crate) use nvrtc::describe;
pub use signature::demangle;

use crate::libraries::Selection;

#[derive(Serialize, Deserialize)]
pub struct CompileRequest {
    pub code: KernelCode,
    /// The card's, such as 90.
    pub architecture: i32,
    pub libraries: Selection,
    pub memory_bytes: u64,
    pub seconds: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompiledKernel {
    pub image: KernelImage,
    pub parameters: Vec<Parameter>,
}

/// Gives up this process's access to files for good, so call it only in one that exits afterwards.
pub fn compile(request: &CompileRequest) -> Result<CompiledKernel> {
    let code = &request.code;
    if code.language == Language::Ptx {
        let image = KernelImage { bytes: code.text.clone().into_bytes(), symbol: code.entry.clone() };
        return Ok(CompiledKernel { parameters: signature::of_ptx(&code.text, &code.entry)?, image });
    }
    let compiler = nvrtc::Compiler::load(&request.libraries, request.architecture)?;
    sandbox::enter(request).map_err(|error| {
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

/// The doctor's own kernel, which needs no confining, with what kind of image it became.
pub(crate) fn compile_trial(selection: &Selection, architecture: i32) -> Result<(KernelImage, String)> {
    let compiler = nvrtc::Compiler::load(selection, architecture)?;
    let source = "__global__ void squares(int *values) { values[blockIdx.x] = blockIdx.x * blockIdx.x; }";
    let (bytes, [symbol]) = compiler.compile(source, ["squares"])?;
    Ok((KernelImage { bytes, symbol }, compiler.output()))
}
