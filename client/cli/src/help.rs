//! The examples in `--help`, and shell completions.

use std::io::Write;

use clap::{Args, Command};
use clap_complete::Shell;

/// A command's help shows the examples that begin with its own name.
pub const EXAMPLES: &[&str] = &[
    "gemm a.npy b.csv -o product.npy",
    "gemm x.npy model.safetensors:fc.weight --trans-b --dtype bf16",
    "graph run layer.json --in x=x.npy --in weight=w.npz:fc -o out.npz",
    "graph run model.onnx --in input_ids=ids.npy --precision f16 -o out.npz",
    "graph inspect model.onnx --dim batch_size=8 --profile",
    "model list",
    "model load minilm --version 2",
    "model unload minilm",
    "embed minilm --texts sentences.txt -o vectors.npy",
    "rerank marco gpu --texts sentences.txt",
    "doctor --server gpu-box:7171",
    "bench ping --duration 2s",
    "bench gemm --shape 4096 --dtype bf16 --depth 8",
    "bench launch layer.json --clients 8 --rate 2000 -o report.html",
    "bench model minilm --clients 32",
    "bench embed minilm --clients 64 --lengths 8-200",
    "bench upload --size 256MiB",
    "bench download --size 256MiB --json",
    "login gpu-box:7171 --ca ca.pem",
    "logout",
    "top",
    "top --json",
    "usage --since 30d",
    "usage --hourly --csv",
    "lease end 12",
    "completions bash > ~/.local/share/bash-completion/completions/telegpu",
];

#[derive(Args)]
pub struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub fn print(&self, mut command: Command) -> std::io::Result<()> {
        // The script goes into memory first, since the generator would panic on a closed pipe.
        let mut script = Vec::new();
        let name = command.get_name().to_owned();
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        std::io::stdout().write_all(&script)
    }
}

pub fn with_examples(command: Command, path: &str) -> Command {
    let own = EXAMPLES.iter().filter(|example| format!("{example} ").starts_with(path));
    let mut lines = Vec::from_iter(own.map(|example| format!("  telegpu {example}")));
    if path.is_empty() {
        lines.dedup_by_key(|line| line.split_whitespace().nth(1).map(str::to_owned));
    }
    command.after_help(format!("Examples:\n{}", lines.join("\n"))).mut_subcommands(|inner| {
        let path = format!("{path}{} ", inner.get_name());
        with_examples(inner, &path)
    })
}
