//! The process that compiles one kernel: a request as JSON on stdin, and the outcome on stdout.

use std::io::{self, Write};

pub fn compile_main() -> io::Result<()> {
    let request = serde_json::from_reader(io::stdin().lock())?;
    io::stdout().write_all(&serde_json::to_vec(&telegpu_cuda::compiler::compile(&request))?)
}
