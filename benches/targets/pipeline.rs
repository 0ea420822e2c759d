//! Small launches as separate commands, without a wait between them.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use telegpu_client::Client;

use crate::latency::{in_process, resident_launch};
use crate::{Bench, connect, median, report};

const LAUNCHES: u32 = 20_000;
const DEPTH: usize = 256;
const ROUNDS: usize = 5;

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
    let (launches, mut queue) =
        ((0..outputs).map(|_| resident_launch(gpu)).collect::<Result<Vec<_>>>()?, VecDeque::new());
    for launch in &launches {
        launch().await?;
    }
    let start = Instant::now();
    for launch in launches.iter().cycle().take(LAUNCHES as usize) {
        queue.push_back(launch().submit()?);
        if queue.len() > DEPTH
            && let Some(oldest) = queue.pop_front()
        {
            oldest.await?;
        }
    }
    for launch in queue {
        launch.await?;
    }
    Ok(f64::from(LAUNCHES) / start.elapsed().as_secs_f64())
}
