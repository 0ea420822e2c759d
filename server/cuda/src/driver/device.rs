//! A card with its context.

use std::marker::PhantomData;

use telegpu_graph::{Reason, Result};

use super::Card;
use crate::api::{Status, cu, fetch};
use crate::libraries::Selection;

/// A card whose primary context is current on this thread, for the rest of the process's life.
pub struct Device {
    pub card: Card,
    _thread: PhantomData<*const ()>,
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
        // SAFETY: the first call writes the handle that the second takes.
        unsafe {
            let context = fetch("make a context", |context| cu::cuDevicePrimaryCtxRetain(context, card.0));
            cu::cuCtxSetCurrent(context.map_err(explain)?).or_fail("enter the context")?;
        }
        Ok(Self { card, _thread: PhantomData })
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
