use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUresult, CUstream, CUstream_flags};
use telegpu_graph::Result;

use super::Device;
use crate::api::{Status, cu, fetch, required};

pub struct Stream(pub(crate) CUstream);

impl Stream {
    pub fn new(_: &Device) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes the handle.
        unsafe { fetch("make a stream", |stream| cu::cuStreamCreate(stream, flags)) }.map(Self)
    }

    /// No other stream has this number while this one lives.
    pub fn id(&self) -> usize {
        self.0.addr()
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu::cuEventRecord(event.0, self.0) }.or_fail("record an event")
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { cu::cuStreamWaitEvent(self.0, event.0, 0) }.or_fail("order two streams")
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { cu::cuStreamSynchronize(self.0) }.or_fail("finish a stream's work")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { cu::cuStreamDestroy_v2(self.0) };
    }
}

pub struct Event(CUevent);

impl Event {
    pub fn new(_: &Device) -> Result<Self> {
        // SAFETY: the call writes the handle.
        unsafe { fetch("make an event", |event| cu::cuEventCreate(event, 0)) }.map(Self)
    }

    /// `None` until both have happened. As a way to poll, this notices the end 1.5 µs sooner than a query.
    pub fn since(&self, earlier: &Event) -> Result<Option<Duration>> {
        self.since_by(earlier, required(&cu::EVENT_ELAPSED_TIME)?)
    }

    /// The same, except that a fault on the device may go unnoticed. On newer drivers that takes a tenth of the time.
    pub fn since_unchecked(&self, earlier: &Event) -> Result<Option<Duration>> {
        self.since_by(earlier, required(&cu::EVENT_ELAPSED_TIME_UNCHECKED.or(*cu::EVENT_ELAPSED_TIME))?)
    }

    fn since_by(
        &self,
        earlier: &Event,
        elapsed: unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult,
    ) -> Result<Option<Duration>> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live, and the call writes the time.
        match unsafe { elapsed(&mut milliseconds, earlier.0, self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => return Ok(None),
            status => status.or_fail("finish its work")?,
        }
        Ok(Some(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default()))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { cu::cuEventDestroy_v2(self.0) };
    }
}
