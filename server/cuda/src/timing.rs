//! Tells when a piece of work has ended, and how long the device took for it.
//!
//! Two events time the work. Recording one takes the host nearly as long as a launch does, so on an idle device a
//! graph's launch goes first. The start event then follows on a stream of its own, and the host's clock says how late it was.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use telegpu_compiler::{Backend, BadIndex, Finished, Work};
use telegpu_graph::Result;

use crate::driver::{Device, DeviceBuffer, Event, PinnedStatus, Stream};

pub struct Timers {
    timers: RefCell<Vec<Rc<Timer>>>,
    /// No work runs on this stream, so an event on it happens at once.
    idle_stream: Stream,
}

struct Timer {
    start: Event,
    end: Event,
    late_start: Cell<Option<LateStart>>,
    status: OnceCell<PinnedStatus>,
    has_status: Cell<bool>,
}

#[derive(Clone, Copy)]
struct LateStart {
    launched: Instant,
    /// The start event was recorded this long after the work was launched.
    delay: Duration,
}

/// The events around one piece of work. They are used again once this is dropped.
pub struct Fence(Rc<Timer>);

impl Timers {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { timers: RefCell::default(), idle_stream: Stream::new(device)? })
    }

    pub fn fence(&self, device: &Device) -> Result<Fence> {
        let mut timers = self.timers.borrow_mut();
        if let Some(unused) = timers.iter().find(|timer| Rc::strong_count(timer) == 1) {
            return Ok(Fence(unused.clone()));
        }
        let timer = Rc::new(Timer {
            start: Event::new(device)?,
            end: Event::new(device)?,
            late_start: Cell::new(None),
            status: OnceCell::new(),
            has_status: Cell::new(false),
        });
        timers.push(timer.clone());
        Ok(Fence(timer))
    }

    /// Times the work, which `start` puts on the stream.
    pub fn time<'w, B: Backend<Buffer = DeviceBuffer>>(
        &self,
        device: &Device,
        stream: &Stream,
        Fence(timer): &Fence,
        work: Work<'w, B>,
        start: impl FnOnce(Work<'w, B>) -> Result<()>,
    ) -> Result<()> {
        let status = if let Work::Replay { status, .. } = work { status } else { None };
        let is_unused = |other: &Rc<Timer>| Rc::ptr_eq(other, timer) || Rc::strong_count(other) == 1;
        let goes_first =
            matches!(work, Work::Replay { times: 1, .. }) && self.timers.borrow().iter().all(is_unused);
        timer.has_status.set(status.is_some());
        timer.late_start.set(None);
        if let Some(status) = status {
            status.fill(stream, 0)?;
        }
        if !goes_first {
            stream.record(&timer.start)?;
        }
        let launched = Instant::now();
        start(work)?;
        if let Some(status) = status {
            timer.pinned_status(device)?.fetch(stream, status)?;
        }
        stream.record(&timer.end)?;
        if goes_first {
            self.idle_stream.record(&timer.start)?;
            timer.late_start.set(Some(LateStart { launched, delay: launched.elapsed() }));
        }
        Ok(())
    }
}

impl Timer {
    fn pinned_status(&self, device: &Device) -> Result<&PinnedStatus> {
        if let Some(status) = self.status.get() {
            return Ok(status);
        }
        let status = PinnedStatus::new(device)?;
        Ok(self.status.get_or_init(|| status))
    }
}

impl Fence {
    pub(crate) fn end(&self) -> &Event {
        &self.0.end
    }

    pub(crate) fn poll(&self) -> Result<Option<Finished>> {
        let timer = &self.0;
        let Some(between_events) = timer.end.since(&timer.start)? else { return Ok(None) };
        let device_time = match timer.late_start.get() {
            None => between_events,
            // The work ended first, or the driver queued both streams together. Only the host's clock can tell then.
            Some(late) if between_events.is_zero() => late.launched.elapsed(),
            Some(late) => late.delay + between_events,
        };
        let status = timer.status.get().filter(|_| timer.has_status.get()).map(PinnedStatus::get);
        let bad_index = status
            .and_then(|[check, index]| Some(BadIndex { check: (check as usize).checked_sub(1)?, index }));
        Ok(Some(Finished { device_time, bad_index }))
    }
}
