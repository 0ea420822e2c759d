//! Small launches as separate commands, without a wait between them.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use telegpu_client::{Client, Pending};

use crate::latency::{in_process, resident_launch};
use crate::{Bench, connect, median, report};

const LAUNCHES: u32 = 20_000;
const DEPTH: usize = 64;
const ROUNDS: usize = 3;

pub async fn run(bench: &Bench) -> Result<()> {
    let (in_process, same_host) = (in_process()?, connect(&bench.daemon.address, true).await?);
    for (what, outputs, target) in [("pipelined launches", 1, 0.9), ("the same into 8 outputs", 8, 1.2)] {
        let mut rates = [Vec::new(), Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let start = Instant::now();
            in_process.launch(LAUNCHES)?;
            rates[0].push(f64::from(LAUNCHES) / start.elapsed().as_secs_f64());
            rates[1].push(rate(&bench.gpu, outputs).await?);
            rates[2].push(rate(&same_host, outputs).await?);
        }
        let [local, remote, shared] = rates.map(median);
        let measured = format!(
            "{:.2}× ({remote:.0} against {local:.0} a second on one stream in process; {shared:.0} through shared memory)",
            remote / local
        );
        report(what, measured, &format!("≥ {target}×"), remote >= target * local);
    }
    Ok(())
}

async fn rate(gpu: &Client, outputs: usize) -> Result<f64> {
    let launches: Vec<_> = (0..outputs).map(|_| resident_launch(gpu)).collect::<Result<_>>()?;
    for launch in &launches {
        launch().await?;
    }
    let commands = launches.iter().cycle().take(LAUNCHES as usize).map(|launch| launch().submit());
    Ok(f64::from(LAUNCHES) / seconds_for(commands).await?)
}

/// Keeps `DEPTH` of the commands queued.
pub async fn seconds_for<T>(
    commands: impl Iterator<Item = telegpu_client::Result<Pending<T>>>,
) -> Result<f64> {
    let (start, mut queue) = (Instant::now(), VecDeque::new());
    for command in commands {
        queue.push_back(command?);
        if queue.len() > DEPTH
            && let Some(oldest) = queue.pop_front()
        {
            oldest.await?;
        }
    }
    for command in queue {
        command.await?;
    }
    Ok(start.elapsed().as_secs_f64())
}
