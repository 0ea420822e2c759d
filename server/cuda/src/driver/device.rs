//! A card with its context.

use std::marker::PhantomData;

use cudarc::driver::sys::CUcontext;
use telegpu_graph::{Reason, Result};

use super::Card;
use crate::api::{Status, cu, fetch};
use crate::libraries::Selection;

/// A card whose primary context is current on this thread, for the rest of the process's life.
pub struct Device {
    pub card: Card,
    pub context: Context,
    _thread: PhantomData<*const ()>,
}

/// A card's primary context, which is never released.
#[derive(Clone, Copy)]
pub struct Context(CUcontext);

// SAFETY: the driver lets any number of threads use one context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes the context current on this thread.
    pub fn enter(self) -> Result<()> {
        // SAFETY: the context is live.
        unsafe { cu::cuCtxSetCurrent(self.0) }.or_fail("enter the context")
    }
}

impl Device {
    pub fn open(selection: &Selection, ordinal: u32) -> Result<Self> {
        selection.load_driver()?;
        let card = Card::count().and_then(|_| Card::find(ordinal))?;
        let explain = |error| match card.is_exclusive() {
            Ok(true) => Reason::DeviceFault
                .error(format!("{error}; the card is in exclusive mode, which admits one process")),
            _ => error,
        };
        // SAFETY: the call writes the handle.
        let context =
            unsafe { fetch("make a context", |context| cu::cuDevicePrimaryCtxRetain(context, card.0)) };
        let context = Context(context.map_err(explain)?);
        context.enter()?;
        Ok(Self { card, context, _thread: PhantomData })
    }

    /// Free and total bytes, as the driver counts them.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: both pointers are valid.
        unsafe { cu::cuMemGetInfo_v2(&mut free, &mut total) }.or_fail("measure the device's memory")?;
        Ok((free as u64, total as u64))
    }
}
