//! Compiles each of the callers' kernels in a child process, which gets a request as JSON and prints the outcome.

use std::io::{self, Write};
use std::process::Stdio;

use futures_util::future::BoxFuture;
use telegpu_cuda::compiler::CompileRequest;
use telegpu_cuda::libraries::Selection;
use telegpu_graph::device::CompiledKernel;
use telegpu_graph::ops::KernelCode;
use telegpu_graph::{Reason, Result, Size, refuse};
use telegpu_ipc::{Countdown, own_command};
use telegpu_runtime::kernels::KernelCompiler;
use telegpu_runtime::settings::Limits;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The limit on the child's answer. As JSON, a kernel's image takes up to four times its size.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

pub struct ChildCompiler {
    pub limits: Limits,
    pub libraries: Selection,
}

impl KernelCompiler for ChildCompiler {
    fn compile<'a>(
        &'a self,
        code: &'a KernelCode,
        architecture: i32,
    ) -> BoxFuture<'a, Result<CompiledKernel>> {
        Box::pin(self.run(code, architecture))
    }
}

impl ChildCompiler {
    async fn run(&self, code: &KernelCode, architecture: i32) -> Result<CompiledKernel> {
        let limit = self.limits.max_compile_time;
        // The limit on processor time only matters if this process dies first.
        let request = CompileRequest {
            code: code.clone(),
            architecture,
            libraries: self.libraries.clone(),
            memory_bytes: self.limits.max_compile_memory,
            seconds: limit.as_secs() + 2,
        };
        let Some(answer) = Countdown::new(limit).run(ask(&request)).await else {
            refuse!(
                LimitExceeded,
                "the kernel did not compile within {limit:?} (--max-compile-time); simplify it"
            );
        };
        let answer = answer
            .map_err(|error| Reason::Internal.error(format!("the compiler could not be run: {error}")))?;
        let Ok(outcome) = serde_json::from_slice::<Result<CompiledKernel>>(&answer) else {
            let memory = Size(request.memory_bytes);
            refuse!(
                LimitExceeded,
                "the compiler crashed, ran out of its {memory} (--max-compile-memory), or made too large an image; simplify the kernel"
            );
        };
        outcome
    }
}

async fn ask(request: &CompileRequest) -> std::io::Result<Vec<u8>> {
    let mut command = own_command("compile");
    // The cards are hidden, since a newer NVRTC would otherwise start the driver to use its cache.
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn()?;
    let mut answer = Vec::new();
    let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Ok(answer);
    };
    stdin.write_all(&serde_json::to_vec(request)?).await?;
    drop(stdin);
    stdout.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).await?;
    child.kill().await.map(|()| answer)
}

/// Runs the child process, which compiles the request on stdin and prints the outcome.
pub fn main() -> io::Result<()> {
    let request = serde_json::from_reader(io::stdin().lock())?;
    io::stdout().write_all(&serde_json::to_vec(&telegpu_cuda::compiler::compile(&request))?)
}
