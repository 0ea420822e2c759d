//! Compiles a caller's CUDA C++, in a process of its own that needs no GPU.

mod nvrtc;
mod sandbox;
mod signature;

use serde::{Deserialize, Serialize};
use telegpu_graph::device::{CompiledKernel, KernelImage};
use telegpu_graph::ops::{KernelCode, Language};
use telegpu_graph::{Reason, Result};

use crate::libraries::Selection;
use nvrtc::Output;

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
        let parameters = signature::of_ptx(&code.text, &code.entry)?;
        return Ok(CompiledKernel { parameters, image, has_variables: declares_variables(&code.text) });
    }
    let compiler = Nvrtc::load(&request.libraries, request.architecture)?;
    sandbox::enter(request.memory_bytes, request.seconds).map_err(|error| {
        Reason::Unsupported.error(format!("the compiler cannot be confined on this server: {error}"))
    })?;

    // The mangled name of a template that takes the kernel's type spells out its parameters.
    let probe = format!("telegpu_probe<decltype(&{})>", code.entry);
    let source =
        format!("template <typename Kernel> __global__ void telegpu_probe() {{}}\n#line 1\n{}\n", code.text);
    let Output { image: bytes, ptx, symbols: [symbol, probe] } =
        compiler.compile(&source, [&code.entry, &probe])?;
    Ok(CompiledKernel {
        parameters: signature::of_probe(&demangle(&probe))?,
        image: KernelImage { bytes, symbol },
        has_variables: declares_variables(&String::from_utf8_lossy(&ptx)),
    })
}

/// Looks for a declaration in the global space. The compiler's own strings and tables never change, and do not count.
fn declares_variables(ptx: &str) -> bool {
    const COMPILERS_OWN: [&str; 4] = ["$", "__cudart_", "__unnamed_", "__nv_"];
    let is_variable = |statement: &str| {
        let mut words = statement.split_whitespace().skip_while(|word| *word != ".global");
        let is_declaration = words.next().is_some() && !statement.contains(".ptr");
        let name =
            words.find(|word| !word.starts_with(|letter: char| letter == '.' || letter.is_ascii_digit()));
        is_declaration && name.is_none_or(|name| !COMPILERS_OWN.iter().any(|prefix| name.starts_with(prefix)))
    };
    ptx.lines()
        .map(|line| line.split("//").next().unwrap_or_default())
        .flat_map(|line| line.split(';'))
        .any(is_variable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_callers_own_variables_count() {
        for declaration in
            [".global .align 4 .u32 calls;", ".visible .global .f32 table[4] = {1, 2}; // ours"]
        {
            assert!(declares_variables(declaration), "{declaration}");
        }
        for other in [
            "ld.global.f32 %f1, [%rd1]; // no .global variable",
            ".global .align 1 .b8 $str[3] = {37, 100};",
            ".global .align 4 .b8 __cudart_i2opi_f[24] = {65};",
            ".param .u64 .ptr .global .align 4 k_param_0,",
            ".const .align 4 .b8 weights[16];",
        ] {
            assert!(!declares_variables(other), "{other}");
        }
    }
}
