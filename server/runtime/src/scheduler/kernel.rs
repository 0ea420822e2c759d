//! Loads a caller's kernel into a private worker.

use std::time::Duration;

use telegpu_graph::Result;
use telegpu_graph::device::KernelImage;
use telegpu_ipc::messages::Request;

use super::Scheduler;
use super::memory::evict_plans_elsewhere;
use crate::users::User;

impl Scheduler {
    /// Loads a kernel, and returns the id under which graphs can launch it.
    pub async fn load_kernel(&self, user: &User, image: KernelImage) -> Result<u64> {
        // Only the worker knows how much memory the kernel needs, so this makes as much room as it can.
        evict_plans_elsewhere(user, u64::MAX, None).await;
        let id = self.new_id();
        let turn = self.launches.turn(user, Duration::ZERO).await;
        self.link.request(user.payer(), Request::LoadKernel(id, image), turn).wait().await.map(|_| id)
    }
}
