//! Where a lease's tensor has its values, and how much of the lease is in each place.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use telegpu_graph::Error;

use super::parked::Parked;
use crate::users::ParkedCharge;

pub enum Whereabouts {
    /// Its first writer has not been sent to the worker yet.
    Unwritten,
    Device,
    /// While it has the charge, it counts against its user's quota as if it were on the device.
    Parked(Arc<Parked>, Option<ParkedCharge>),
    Failed(Error),
}

/// The totals of one lease's tensors.
#[derive(Default)]
pub struct Holdings {
    device_bytes: AtomicU64,
    parked_bytes: AtomicU64,
    /// The count of tensors that are parked or have failed. While it is 0, no command has to look at each of its own.
    absent: AtomicU64,
}

impl Holdings {
    pub fn device_bytes(&self) -> u64 {
        self.device_bytes.load(SeqCst)
    }

    pub fn parked_bytes(&self) -> u64 {
        self.parked_bytes.load(SeqCst)
    }

    pub fn has_absent_tensors(&self) -> bool {
        self.absent.load(SeqCst) > 0
    }

    pub fn note_move(&self, bytes: u64, from: &Whereabouts, to: &Whereabouts) {
        self.count(to, bytes, |total, amount| total.fetch_add(amount, SeqCst));
        self.count(from, bytes, |total, amount| total.fetch_sub(amount, SeqCst));
    }

    fn count(&self, place: &Whereabouts, bytes: u64, change: fn(&AtomicU64, u64) -> u64) {
        match place {
            Whereabouts::Unwritten => {}
            Whereabouts::Device => _ = change(&self.device_bytes, bytes),
            Whereabouts::Failed(_) => _ = change(&self.absent, 1),
            Whereabouts::Parked(..) => {
                change(&self.parked_bytes, bytes);
                change(&self.absent, 1);
            }
        }
    }
}
