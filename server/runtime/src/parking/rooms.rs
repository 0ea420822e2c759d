//! All of a server's parking: one store, a room for each device, and a list of leases for each user.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_shm::Payer;

use super::residence::Siblings;
use super::room::Room;
use super::store::Store;
use crate::scheduler::Scheduler;
use crate::settings::Limits;
use crate::state::StateFolder;
use crate::supervisor::Supervisor;
use crate::users::{MemoryBook, User};

pub struct Parking {
    pub(crate) store: Arc<Store>,
    rooms: HashMap<String, Arc<Room>>,
    siblings: Mutex<HashMap<Payer, Arc<Siblings>>>,
}

impl Parking {
    pub fn new(
        supervisor: &Supervisor,
        book: &MemoryBook,
        limits: Limits,
        budget_bytes: u64,
        folder: Option<Arc<StateFolder>>,
    ) -> Arc<Self> {
        // With a state folder, a dormant lease is in host memory only until the disk takes it, and must not end for that.
        let keeps_leases = folder.is_some();
        let store = Store::new(budget_bytes, folder);
        if !keeps_leases {
            let lapsed = book.lapsed.clone();
            let reclaim = move |budget: &_, shortfall| {
                lapsed.give_way_to_limit(None, budget, shortfall, "--park-memory")
            };
            store.budget.reclaim_with(reclaim);
        }
        let rooms = supervisor
            .devices()
            .iter()
            .map(|device| (device.label.clone(), Room::new(store.clone(), limits)));
        Arc::new(Self { rooms: rooms.collect(), store, siblings: Mutex::default() })
    }

    pub fn room(&self, scheduler: &Scheduler) -> &Arc<Room> {
        &self.rooms[&scheduler.link.label]
    }

    pub(crate) fn siblings(&self, user: &User) -> Arc<Siblings> {
        self.siblings.lock().entry(user.payer()).or_default().clone()
    }

    /// Returns the host memory that parked tensors take.
    pub fn host_bytes(&self) -> u64 {
        self.store.budget.used()
    }
}
