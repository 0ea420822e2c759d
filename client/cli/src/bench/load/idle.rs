//! What a request costs while the tester sends nothing else. Latency under load is split by it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use telegpu_client::Result;

use super::caller::Caller;
use crate::bench::report::micros;

const TRIES: usize = 31;
const LONG_ENOUGH: Duration = Duration::from_millis(200);

/// Medians.
#[derive(Clone, Copy, Serialize)]
pub struct Idle {
    /// Of a call that does no work.
    pub round_trip_us: f64,
    /// Of the request that moves the most bytes.
    pub request_us: f64,
    /// What that takes beyond its time on the device.
    #[serde(skip)]
    pub overhead_us: f64,
    #[serde(skip)]
    pub bytes: u64,
}

impl Idle {
    pub async fn measure(caller: Arc<Caller>) -> Result<Self> {
        let (script, connection) = (&caller.scene.script, caller.link.gpu.connection());
        let heaviest = script.heaviest();
        let [round_trip_us, _] =
            medians(|| async { connection.server_info().await.map(|_| Duration::ZERO) }).await?;
        let [request_us, overhead_us] =
            medians(|| async { Ok(caller.send(heaviest, 0).await?.device_time) }).await?;
        Ok(Self { round_trip_us, request_us, overhead_us, bytes: script.cases[heaviest].bytes })
    }
}

/// Of the whole time, and of what is left without the device's, which `once` gives.
async fn medians<F: Future<Output = Result<Duration>>>(once: impl Fn() -> F) -> Result<[f64; 2]> {
    let (start, mut wholes, mut rests) = (Instant::now(), Vec::new(), Vec::new());
    while wholes.is_empty() || (wholes.len() < TRIES && start.elapsed() < LONG_ENOUGH) {
        let lap = Instant::now();
        let (device_time, whole) = (once().await?, lap.elapsed());
        wholes.push(whole);
        rests.push(whole.saturating_sub(device_time));
    }
    Ok([wholes, rests].map(|mut times| {
        times.sort();
        micros(times[(times.len() - 1) / 2])
    }))
}
