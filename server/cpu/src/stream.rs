//! A stream is a thread with a queue.

use std::io;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

use telegpu_compiler::{BadIndex, Finished};
use telegpu_graph::Result;

pub type Fence = Arc<OnceLock<Result<Finished>>>;

pub struct Stream(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Stream {
    pub fn start() -> io::Result<Self> {
        let (queue, tasks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::Builder::new()
            .name("cpu-stream".to_owned())
            .spawn(|| tasks.into_iter().for_each(|task| task()))?;
        Ok(Self(queue))
    }

    pub fn enqueue(
        &self,
        after: &[&Fence],
        work: impl FnOnce() -> Result<Option<BadIndex>> + Send + 'static,
    ) -> Fence {
        let after: Vec<Fence> = after.iter().copied().cloned().collect();
        let fence = Fence::default();
        let finished = fence.clone();
        let task = move || {
            for earlier in after {
                earlier.wait();
            }
            let start = Instant::now();
            finished
                .get_or_init(|| work().map(|bad_index| Finished { device_time: start.elapsed(), bad_index }));
        };
        self.0.send(Box::new(task)).expect("a stream's thread lives as long as its queue");
        fence
    }
}
