//! Times two of a library's algorithms against each other.
//!
//! A model reads its weights from memory, and a loop of one call finds them in the L2 cache. Other algorithms can win
//! in each case, so a race times both, and adds them up.

use std::rc::Rc;
use std::time::Duration;

use telegpu_compiler::Allocate;
use telegpu_graph::Result;

use crate::driver::{Device, DeviceBuffer, Event, Graph, GraphExec, Stream};

/// A longer call is not tuned, since others would wait for its race, and the card's power limit would blur the times.
pub const LONGEST_CALL: Duration = Duration::from_micros(250);
/// A short call is made several times in a row, so that the launch does not decide the time.
const SAMPLE: Duration = Duration::from_micros(50);
const MOST_CALLS: u64 = 8;
/// The quickest of these counts.
const ROUNDS: usize = 3;
/// A candidate must take at most this share of the time, so that noise changes no algorithm.
const WINNING_SHARE: f64 = 0.95;
/// In every type, this byte makes an ordinary number that is not zero.
const FILLING: u8 = 0x35;

pub struct Bench<'a> {
    pub device: &'a Device,
    pub stream: &'a Stream,
    pub allocate: Allocate<'a, DeviceBuffer>,
    /// The estimated time of one call.
    pub estimate: Duration,
}

impl Bench<'_> {
    /// Returns how many calls make one sample. Each needs weights of its own, so that all of them miss the cache.
    pub fn calls(&self) -> u64 {
        (SAMPLE.div_duration_f64(self.estimate) as u64).clamp(1, MOST_CALLS)
    }

    /// `launch` makes the call of that number. A candidate that the library refuses to run is not quicker.
    pub fn is_quicker<S>(
        &self,
        [candidate, best]: [&S; 2],
        operands: &[&Rc<DeviceBuffer>],
        launch: impl Fn(&S, u64) -> Result<()>,
    ) -> Result<bool> {
        let evictor = (self.allocate)(2 * self.device.card.l2_bytes()?)?;
        let capture = |solution| {
            Graph::capture(self.stream, || (0..self.calls()).try_for_each(|number| launch(solution, number)))?
                .instantiate()
        };
        let Ok(challenger) = capture(candidate) else { return Ok(false) };
        let holder = capture(best)?;
        let filled = operands.iter().try_for_each(|buffer| buffer.fill(self.stream, FILLING));
        let times = filled.and_then(|()| self.race([&challenger, &holder], &evictor));
        // The buffers must outlive whatever was started, also after a failure.
        self.stream.synchronize()?;
        times.map(|[challenger, holder]| challenger < holder.mul_f64(WINNING_SHARE))
    }

    fn race(&self, rivals: [&GraphExec; 2], evictor: &DeviceBuffer) -> Result<[Duration; 2]> {
        let start = Event::new(self.device)?;
        let end = Event::new(self.device)?;
        let mut quickest = [Duration::MAX; 2];
        for _ in 0..ROUNDS {
            for (rival, quickest) in rivals.iter().zip(&mut quickest) {
                evictor.fill(self.stream, 0)?;
                self.stream.record(&start)?;
                // The second launch finds in the cache what the first one has read.
                rival.launch(self.stream)?;
                rival.launch(self.stream)?;
                self.stream.record(&end)?;
                self.stream.synchronize()?;
                *quickest = end.since(&start)?.unwrap_or(Duration::MAX).min(*quickest);
            }
        }
        Ok(quickest)
    }
}
