//! Processes that each await their launches: through telegpu, straight on the card, and through Python.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::child::Child;
use crate::latency::{SIZE, in_process, resident_launch};
use crate::pipeline::local_rate;
use crate::{Bench, connect, report};

/// Makes this program one of the processes: `direct`, `tcp ADDRESS` or `shared ADDRESS`.
pub const ROLE: &str = "TELEGPU_BENCH_ROLE";
const PERIOD: Duration = Duration::from_millis(1500);

pub async fn run(bench: &Bench) -> Result<()> {
    let [tcp, shared] = ["tcp", "shared"].map(|way| format!("{way} {}", bench.daemon.address));
    let local = local_rate(&in_process(SIZE, 1)?)?;
    let remote = total(&tcp, 8)?;
    let shared = total(&shared, 8)?;
    let many = total(&tcp, 80)?;
    let direct = total("direct", 8)?;
    let slower = remote.min(shared);
    let measured = format!(
        "{:.2}× ({remote:.0} a second over TCP and {shared:.0} on the same host, against {local:.0})",
        slower / local
    );
    let what = "8 clients that each await their launches, against a local loop on one stream";
    report(what, measured, "≥ 1.3×", slower >= 1.3 * local);
    let measured = format!("{:.1}× (they make {direct:.0} a second)", remote / direct);
    report("8 clients against 8 processes on the card", measured, "≥ 5×", remote >= 5.0 * direct);
    report(
        "80 clients against 8",
        format!("{:.2}× ({many:.0} a second)", many / remote),
        "≥ 0.8×",
        many >= 0.8 * remote,
    );

    let mut peers = Child::peers()?;
    let [calls, streams] =
        ["calls", "stream"].map(|style| peers.ask(&format!("grpc_rate {style} {}", PERIOD.as_secs_f64())));
    let [calls, streams] = [calls?, streams?];
    let ratio = remote / calls.max(streams);
    let measured =
        format!("{ratio:.1}× (it makes {calls:.0} a second as calls, and {streams:.0} on streams)");
    report("8 clients against a Python grpcio and PyTorch server", measured, "≥ 20×", ratio >= 20.0);
    Ok(())
}

fn total(role: &str, processes: usize) -> Result<f64> {
    let start = |_| Child::start(Command::new(std::env::current_exe()?).env(ROLE, role));
    let mut children: Vec<_> = (0..processes).map(start).collect::<Result<_>>()?;
    children.iter_mut().try_for_each(|child| child.answer().map(drop))?;
    children.iter_mut().try_for_each(|child| child.tell("go"))?;
    children.iter_mut().map(Child::answer).sum()
}

pub async fn play(role: &str) -> Result<()> {
    let Some((way, address)) = role.split_once(' ') else {
        let in_process = in_process(SIZE, 1)?;
        return count(async || Ok(in_process.launch(1)?)).await;
    };
    let gpu = connect(address, way == "shared").await?;
    let launch = resident_launch(&gpu)?;
    count(async || Ok(launch().await.map(drop)?)).await?;
    Ok(gpu.close().await?)
}

async fn count(mut launch: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    launch().await?;
    println!("0");
    std::io::stdin().read_line(&mut String::new())?;
    let start = Instant::now();
    let mut launches = 0_u32;
    while start.elapsed() < PERIOD {
        launch().await?;
        launches += 1;
    }
    println!("{}", f64::from(launches) / start.elapsed().as_secs_f64());
    Ok(())
}
