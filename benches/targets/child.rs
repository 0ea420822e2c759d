//! Other processes that give a figure for each line that they are sent.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

pub struct Child {
    process: std::process::Child,
    answers: Arc<Mutex<BufReader<ChildStdout>>>,
}

impl Child {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no output")?);
        Ok(Self { answers: Arc::new(Mutex::new(answers)), process })
    }

    /// PyTorch, NumPy, grpcio and Arrow Flight.
    pub fn peers() -> Result<Self> {
        Self::python("peers.py")
    }

    /// One of `scripts/`, under `$PYTHON` or `python3`.
    pub fn python(script: &str) -> Result<Self> {
        Self::python_with(script, &[])
    }

    pub fn python_with(script: &str, arguments: &[&str]) -> Result<Self> {
        let python = std::env::var("PYTHON").unwrap_or("python3".into());
        Self::start(Command::new(python).arg(format!("scripts/{script}")).args(arguments))
    }

    pub fn ask(&mut self, question: &str) -> Result<f64> {
        self.tell(question).and_then(|()| self.answer())
    }

    pub fn tell(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.process.stdin.as_ref().context("no input")?, "{line}")?)
    }

    pub fn answer(&mut self) -> Result<f64> {
        figure(&self.answers)
    }

    /// Waits on another thread.
    pub async fn answer_later(&mut self) -> Result<f64> {
        let answers = self.answers.clone();
        tokio::task::spawn_blocking(move || figure(&answers)).await?
    }
}

fn figure(answers: &Mutex<BufReader<ChildStdout>>) -> Result<f64> {
    let mut line = String::new();
    answers.lock().unwrap_or_else(PoisonError::into_inner).read_line(&mut line)?;
    line.trim().parse().context("a child process gave no figure")
}

impl Drop for Child {
    fn drop(&mut self) {
        // This closes its input, at which it ends.
        let _ = self.process.wait();
    }
}
