//! What every model needs of the server.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::supervisor::Supervisor;
use telegpu_runtime::users::User;
use tokio::sync::Notify;

use crate::config::{Devices, ModelConfig};
use crate::statistics::Statistics;

pub struct Host {
    pub supervisor: Arc<Supervisor>,
    /// The server's own account, which holds the weights and the plans that all users share.
    pub server: User,
    pub limits: Limits,
    pub readiness_changed: Notify,
    /// These outlive a load, since a counter that falls would look like a restart.
    pub statistics: Mutex<HashMap<(String, u64), Arc<Statistics>>>,
}

impl Host {
    pub fn statistics_of(&self, name: &str, version: u64) -> Arc<Statistics> {
        let new = || Arc::new(Statistics::new(name, version));
        self.statistics.lock().entry((name.to_owned(), version)).or_insert_with(new).clone()
    }

    /// Returns the device of each replica. `None` stands for whichever device has the most free memory.
    pub fn devices_for(&self, config: &ModelConfig) -> Vec<Option<u32>> {
        match &config.devices {
            Devices::One => vec![None],
            Devices::All => self.supervisor.devices().iter().map(|device| Some(device.index)).collect(),
            Devices::These(indices) => indices.iter().copied().map(Some).collect(),
        }
    }
}
