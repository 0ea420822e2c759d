//! What a request costs while the tester sends nothing else. Latency under load is split by it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use telegpu_client::Result;

use super::caller::Caller;
use crate::units::micros;
use crate::workloads::Route;

const TRIES: usize = 31;
const LONG_ENOUGH: Duration = Duration::from_millis(200);

/// The median times of calls that are sent one at a time.
#[derive(Clone, Copy, Serialize)]
pub struct Idle {
    /// This is the time of a call that does no work. Only gRPC has such a call.
    pub round_trip_us: Option<f64>,
    /// This is the time of the request that moves the most bytes.
    pub request_us: f64,
    /// This is what that request takes beyond its time on the device.
    #[serde(skip)]
    pub overhead_us: f64,
    #[serde(skip)]
    pub bytes: u64,
}

impl Idle {
    pub async fn measure(caller: Arc<Caller>) -> Result<Self> {
        let script = &caller.context.script;
        let heaviest = script.heaviest();
        let mut round_trip_us = None;
        if script.cases.iter().all(|case| case.route != Route::Http) {
            let connection = caller.session.gpu()?.connection();
            let [total, _] =
                medians(|| async { connection.server_info().await.map(|_| Duration::ZERO) }).await?;
            round_trip_us = Some(total);
        }
        let [request_us, overhead_us] =
            medians(|| async { Ok(caller.send(heaviest, 0).await?.device_time) }).await?;
        Ok(Self { round_trip_us, request_us, overhead_us, bytes: script.cases[heaviest].bytes })
    }
}

/// Gives the medians of the whole time, and of the time outside the device. `once` gives the device's time.
async fn medians<F: Future<Output = Result<Duration>>>(once: impl Fn() -> F) -> Result<[f64; 2]> {
    let start = Instant::now();
    let mut totals = Vec::new();
    let mut overheads = Vec::new();
    while totals.is_empty() || (totals.len() < TRIES && start.elapsed() < LONG_ENOUGH) {
        let lap = Instant::now();
        let device_time = once().await?;
        let total = lap.elapsed();
        totals.push(total);
        overheads.push(total.saturating_sub(device_time));
    }
    Ok([totals, overheads].map(|mut times| {
        times.sort();
        micros(times[(times.len() - 1) / 2])
    }))
}
