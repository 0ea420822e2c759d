//! What the way to the server costs, and from which size a GEMM is worth the trip.

use std::time::{Duration, Instant};

use serde::Serialize;
use telegpu_client::diagnostics::{Finding, Severity};
use telegpu_client::{Client, Connection, Error, HostTensor, Reason, Result};

use super::local_gemm::LocalGemm;

const PINGS: usize = 9;
/// Nothing is made larger once one try takes this long, so a slow link is not kept busy.
const LONG_ENOUGH: Duration = Duration::from_millis(200);
const TRANSFER_BYTES: [usize; 5] = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20];
const SIZES: [usize; 14] = [16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096];
/// Once the server has won at this many sizes in a row, larger ones are not tried.
const LASTING_WINS: usize = 3;
const LARGEST_SERIAL_SIZE: usize = 512;

#[derive(Default, Serialize)]
pub struct Link {
    pub(super) round_trip_us: Option<u128>,
    /// The tensors and the GEMMs travel this way. The round trip is always over the network.
    transport: Option<String>,
    upload_bytes_per_second: Option<f64>,
    download_bytes_per_second: Option<f64>,
    /// The server wins at square f32 GEMMs from this side on. It is `None` if the server lost at the largest one tried.
    wins_from_size_sent: Option<usize>,
    wins_from_size_resident: Option<usize>,
    gemms: Vec<GemmTimes>,
    /// This error ended the measurements early.
    #[serde(skip)]
    pub(super) failure: Option<Error>,
}

/// The times of one GEMM here and on the server, in microseconds.
#[derive(Serialize)]
struct GemmTimes {
    size: usize,
    local_us: f64,
    /// This is `None` once sending the operands has become too slow to try.
    sent_us: Option<f64>,
    resident_us: f64,
}

/// Gives the median time of a few tries, or of only two if they are slow.
async fn median_time<F: Future<Output = Result<()>>>(mut once: impl FnMut() -> F) -> Result<Duration> {
    let start = Instant::now();
    let mut times = Vec::new();
    // At least two tries are made, since the first pays for planning.
    while times.len() < 7 && (times.len() < 2 || start.elapsed() < LONG_ENOUGH) {
        let lap = Instant::now();
        once().await?;
        times.push(lap.elapsed());
    }
    times.sort();
    Ok(times[(times.len() - 1) / 2])
}

fn values(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at % 1009) as f32 / 1009.0 - 0.5).collect()
}

/// Gives the median time of a call that does no work.
pub async fn round_trip_us(connection: &Connection) -> Result<u128> {
    let mut round_trips = Vec::new();
    for _ in 0..PINGS {
        let start = Instant::now();
        connection.server_info().await?;
        round_trips.push(start.elapsed().as_micros());
    }
    round_trips.sort();
    Ok(round_trips[PINGS / 2])
}

/// Gives the shorter time of one core and of all cores, since threads cost a small product more than they bring.
async fn time_locally(local: &LocalGemm, matrix: &[f32], size: usize) -> Result<Duration> {
    let mut product = vec![0.0; size * size];
    let mut multiply = |is_parallel| {
        local.square(matrix, size, &mut product, is_parallel);
        std::future::ready(Ok(()))
    };
    let parallel = median_time(|| multiply(true)).await?;
    if size > LARGEST_SERIAL_SIZE {
        return Ok(parallel);
    }
    Ok(parallel.min(median_time(|| multiply(false)).await?))
}

impl Link {
    /// Times transfers and GEMMs of growing sizes. Running out of memory on the device only ends the growing.
    pub async fn measure(gpu: &Client) -> Self {
        let mut link = Self { transport: Some(gpu.transport().to_string()), ..Self::default() };
        let transfer_error = link.time_transfers(gpu).await.err();
        let gemm_error = link.time_gemms(gpu).await.err();
        link.wins_from_size_sent =
            wins_from(link.gemms.iter().filter_map(|gemm| Some((gemm.size, gemm.sent_us? < gemm.local_us))));
        link.wins_from_size_resident =
            wins_from(link.gemms.iter().map(|gemm| (gemm.size, gemm.resident_us < gemm.local_us)));
        let is_too_large = |error: &Error| {
            matches!(error.reason(), Reason::OutOfMemory | Reason::QuotaExceeded | Reason::LimitExceeded)
                && !link.gemms.is_empty()
        };
        link.failure = transfer_error.into_iter().chain(gemm_error).find(|error| !is_too_large(error));
        link
    }

    async fn time_transfers(&mut self, gpu: &Client) -> Result<()> {
        for bytes in TRANSFER_BYTES {
            let data = HostTensor::new([bytes as u64 / 4], values(bytes / 4))?;
            let up = median_time(|| async { gpu.upload(&data)?.ready().await }).await?;
            let tensor = gpu.upload(&data)?;
            tensor.ready().await?;
            let down = median_time(|| async { tensor.download().await.map(drop) }).await?;
            let faster = |best: Option<f64>, time: Duration| {
                Some(best.unwrap_or_default().max(bytes as f64 / time.as_secs_f64()))
            };
            self.upload_bytes_per_second = faster(self.upload_bytes_per_second, up);
            self.download_bytes_per_second = faster(self.download_bytes_per_second, down);
            if up.max(down) > LONG_ENOUGH / 2 {
                break;
            }
        }
        Ok(())
    }

    async fn time_gemms(&mut self, gpu: &Client) -> Result<()> {
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let local_gemm = LocalGemm::start()?;
        let mut may_send = true;
        for size in SIZES {
            let numbers = values(size * size);
            let local = time_locally(&local_gemm, &numbers, size).await?;
            let operand = HostTensor::new([size as u64; 2], numbers)?;
            let sent = if may_send {
                Some(median_time(|| async { gpu.gemm(&operand, &operand).await.map(drop) }).await?)
            } else {
                None
            };
            let a = gpu.upload(&operand)?;
            let result = gpu.upload(&operand)?;
            result.ready().await?;
            let resident =
                median_time(|| async { gpu.gemm(&a, &a).write_to(&result)?.await.map(drop) }).await?;
            self.gemms.push(GemmTimes {
                size,
                local_us: micros(local),
                sent_us: sent.map(micros),
                resident_us: micros(resident),
            });

            may_send = sent.is_some_and(|sent| sent < LONG_ENOUGH);
            let wins = |gemm: &&GemmTimes| gemm.sent_us.unwrap_or(0.0).max(gemm.resident_us) < gemm.local_us;
            let is_settled = self.gemms.iter().rev().take_while(wins).count() >= LASTING_WINS;
            let next_upload =
                self.upload_bytes_per_second.map_or(0.0, |speed| 32.0 * (size * size) as f64 / speed);
            if is_settled
                || local.max(resident) > LONG_ENOUGH / 4
                || next_upload > 10.0 * LONG_ENOUGH.as_secs_f64()
            {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn line(&self) -> Option<String> {
        let speed = |bytes: f64| {
            if bytes < 1e9 { format!("{:.1} MB/s", bytes / 1e6) } else { format!("{:.1} GB/s", bytes / 1e9) }
        };
        let speeds =
            self.upload_bytes_per_second.zip(self.download_bytes_per_second).zip(self.transport.as_ref());
        let speeds = speeds.map_or(String::new(), |((up, down), way)| {
            format!("; {} up, {} down, by {way}", speed(up), speed(down))
        });
        Some(format!("link      {} µs a round trip{speeds}", self.round_trip_us?))
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        let verdict = |wins_from: Option<usize>, largest: usize| match wins_from {
            Some(size) => format!("wins from {size}³ on"),
            None => format!("still loses at {largest}³"),
        };
        let sent =
            verdict(self.wins_from_size_sent, self.gemms.iter().rfind(|gemm| gemm.sent_us.is_some())?.size);
        let resident = verdict(self.wins_from_size_resident, self.gemms.last()?.size);
        Some(Finding::new(
            "BREAK_EVEN",
            Severity::Info,
            format!(
                "against this machine's CPU at f32 GEMMs, over this link, the server {sent} with operands sent, and {resident} with operands resident"
            ),
            "Below that, multiply here, keep tensors on the device, or put many small operations into one graph",
        ))
    }
}

/// Gives the size from which the server won at every larger one too.
fn wins_from(outcomes: impl DoubleEndedIterator<Item = (usize, bool)>) -> Option<usize> {
    outcomes.rev().take_while(|&(_, is_won)| is_won).last().map(|(size, _)| size)
}

#[cfg(test)]
mod tests {
    use super::wins_from;

    #[test]
    fn a_lucky_win_before_a_loss_does_not_count() {
        assert_eq!(wins_from([(16, true), (32, false), (64, true), (96, true)].into_iter()), Some(64));
        assert_eq!(wins_from([(16, true), (32, false)].into_iter()), None);
    }
}
