//! Tells when a piece of work has ended, and how long the device took for it.
//!
//! Two events time the work, and each costs both the host and the device about 1.5 µs. So the start event is saved or
//! moved where that is possible, as [`Start`] shows.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use telegpu_compiler::{Backend, BadIndex, Finished, Work};
use telegpu_graph::Result;

use crate::driver::{Device, DeviceBuffer, Event, PinnedMark, PinnedStatus, Stream};

/// Work that has not ended is checked for a fault this often.
const CHECK_INTERVAL: Duration = Duration::from_micros(500);

pub struct Timers {
    timers: RefCell<Vec<Rc<Timer>>>,
    /// No work runs on this stream, so an event on it happens at once.
    idle_stream: Stream,
    /// The number of the latest lone run that has ended. This is `None` where streams cannot write to memory.
    mark: Option<PinnedMark>,
    lone_runs: Cell<u32>,
}

struct Timer {
    start: RefCell<Start>,
    start_event: Event,
    end_event: Event,
    /// The stream on which this work is the last.
    last_on: Cell<Option<usize>>,
    status: OnceCell<PinnedStatus>,
    has_status: Cell<bool>,
    /// Until then, polls need not look for a fault. With `None`, each must.
    trusted_until: Cell<Option<Instant>>,
}

enum Start {
    /// The start event stands before the work.
    Event,
    /// The work was queued right behind other work, whose end is its start.
    Behind(Rc<Timer>),
    /// On an idle device, a run is launched first. The start event follows on a stream of its own, after that delay.
    /// The run also sets the mark to that number, which shows its end over a microsecond before its event does.
    Lone { launched: Instant, delay: Duration, number: u32 },
}

/// What the timers cannot see in the work itself.
pub struct Circumstances {
    /// Whether the stream has been told to wait for another before the work.
    pub waits: bool,
    /// Whether the work may be reported as done although the device has had a fault.
    pub is_trusted: bool,
}

/// The events around one piece of work. They are used again once this is dropped.
pub struct Fence(Rc<Timer>);

impl Timers {
    pub fn new(device: &Device) -> Result<Self> {
        let idle_stream = Stream::new(device)?;
        let mark = PinnedMark::new(device, &idle_stream).ok();
        Ok(Self { timers: RefCell::default(), idle_stream, mark, lone_runs: Cell::new(0) })
    }

    pub fn fence(&self, device: &Device) -> Result<Fence> {
        let mut timers = self.timers.borrow_mut();
        if let Some(unused) = timers.iter().find(|timer| Rc::strong_count(timer) == 1) {
            return Ok(Fence(unused.clone()));
        }
        let timer = Rc::new(Timer {
            start: RefCell::new(Start::Event),
            start_event: Event::new(device)?,
            end_event: Event::new(device)?,
            last_on: Cell::new(None),
            status: OnceCell::new(),
            has_status: Cell::new(false),
            trusted_until: Cell::new(None),
        });
        timers.push(timer.clone());
        Ok(Fence(timer))
    }

    /// Times the work, which `launch` puts on the stream.
    pub fn time<'w, B: Backend<Buffer = DeviceBuffer>>(
        &self,
        device: &Device,
        stream: &Stream,
        Fence(timer): &Fence,
        Circumstances { waits, is_trusted }: Circumstances,
        work: Work<'w, B>,
        launch: impl FnOnce(Work<'w, B>) -> Result<()>,
    ) -> Result<()> {
        let is_replay = matches!(work, Work::Replay { .. });
        let status = if let Work::Replay { status, .. } = work { status } else { None };
        let is_unused = |other: &Rc<Timer>| Rc::ptr_eq(other, timer) || Rc::strong_count(other) == 1;
        let is_lone =
            matches!(work, Work::Replay { times: 1, .. }) && self.timers.borrow().iter().all(is_unused);
        timer.has_status.set(status.is_some());
        if let Some(status) = status {
            status.fill(stream, 0)?;
        }
        match self.replace_last_on(stream, timer).filter(|_| is_replay && !waits) {
            Some(earlier) if !earlier.has_ended()? => *timer.start.borrow_mut() = Start::Behind(earlier),
            _ if is_lone => {}
            _ => stream.record(&timer.start_event)?,
        }

        let launched = Instant::now();
        timer.trusted_until.set(is_trusted.then(|| launched + CHECK_INTERVAL));
        launch(work)?;
        if let Some(status) = status {
            timer.pinned_status(device)?.fetch(stream, status)?;
        }
        if is_lone { self.end_lone_run(stream, timer, launched) } else { stream.record(&timer.end_event) }
    }

    fn replace_last_on(&self, stream: &Stream, timer: &Timer) -> Option<Rc<Timer>> {
        let id = Some(stream.id());
        let earlier = self.timers.borrow().iter().find(|other| other.last_on.get() == id).cloned();
        timer.last_on.set(id);
        earlier.inspect(|earlier| earlier.last_on.set(None))
    }

    fn end_lone_run(&self, stream: &Stream, timer: &Timer, launched: Instant) -> Result<()> {
        let number = self.lone_runs.get().wrapping_add(1);
        self.lone_runs.set(number);
        if let Some(mark) = &self.mark {
            mark.set(stream, number)?;
        }
        stream.record(&timer.end_event)?;
        self.idle_stream.record(&timer.start_event)?;
        *timer.start.borrow_mut() = Start::Lone { launched, delay: launched.elapsed(), number };
        Ok(())
    }

    pub fn poll(&self, Fence(timer): &Fence) -> Result<Option<Finished>> {
        let device_time = match &*timer.start.borrow() {
            Start::Event => timer.time_since(&timer.start_event)?,
            Start::Behind(earlier) => timer.time_since(&earlier.end_event)?,
            &Start::Lone { launched, delay, number } => match timer.time_since(&timer.start_event)? {
                // The work ended first, or the driver queued both streams together. Only the host's clock can tell then.
                Some(Duration::ZERO) => Some(launched.elapsed()),
                Some(between_events) => Some(delay + between_events),
                // The event follows the mark at once, so the work has only just ended.
                None => self.mark.as_ref().filter(|mark| mark.get() == number).map(|_| launched.elapsed()),
            },
        };
        Ok(device_time.map(|device_time| Finished { device_time, bad_index: timer.bad_index() }))
    }
}

impl Timer {
    fn has_ended(&self) -> Result<bool> {
        Ok(self.end_event.since_unchecked(&self.end_event)?.is_some())
    }

    /// Returns the time from that event to the work's end, once both have happened.
    fn time_since(&self, start: &Event) -> Result<Option<Duration>> {
        let now = Instant::now();
        let trusted_until = self.trusted_until.get();
        if trusted_until.is_some_and(|until| now < until) {
            return self.end_event.since_unchecked(start);
        }
        self.trusted_until.set(trusted_until.map(|_| now + CHECK_INTERVAL));
        self.end_event.since(start)
    }

    fn pinned_status(&self, device: &Device) -> Result<&PinnedStatus> {
        if let Some(status) = self.status.get() {
            return Ok(status);
        }
        let status = PinnedStatus::new(device)?;
        Ok(self.status.get_or_init(|| status))
    }

    fn bad_index(&self) -> Option<BadIndex> {
        let [check, index] = self.status.get().filter(|_| self.has_status.get())?.get();
        Some(BadIndex { check: (check as usize).checked_sub(1)?, index })
    }
}

impl Fence {
    pub(crate) fn end(&self) -> &Event {
        &self.0.end_event
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.0.last_on.set(None);
        // This frees the timer of the work before it.
        *self.0.start.borrow_mut() = Start::Event;
    }
}
