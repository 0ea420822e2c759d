//! What every model needs of the server.

use std::sync::Arc;

use telegpu_runtime::parking::Parking;
use telegpu_runtime::settings::Limits;
use telegpu_runtime::supervisor::Supervisor;
use telegpu_runtime::users::User;
use tokio::sync::Notify;

use crate::config::{Devices, ModelConfig};

pub struct Host {
    pub supervisor: Arc<Supervisor>,
    /// The server's own account, which holds the weights and the plans that all users share.
    pub server: User,
    pub limits: Limits,
    pub parking: Arc<Parking>,
    pub readiness_changed: Notify,
}

impl Host {
    /// Returns the device of each replica. `None` stands for whichever device has the most free memory.
    pub fn devices_for(&self, config: &ModelConfig) -> Vec<Option<u32>> {
        match &config.devices {
            Devices::One => vec![None],
            Devices::All => self.supervisor.devices().iter().map(|device| Some(device.index)).collect(),
            Devices::These(indices) => indices.iter().copied().map(Some).collect(),
        }
    }
}
