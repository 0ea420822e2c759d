//! Where a served model's weights come from, each time that a worker needs them.

use std::sync::Arc;

use telegpu_graph::{Error, HostTensor, Result, TensorSpec};
use telegpu_runtime::scheduler::{DeviceTensor, Scheduler, chunks};
use telegpu_runtime::supervisor::wait_for_all;
use telegpu_runtime::users::User;

#[derive(Clone)]
pub enum Weight {
    /// Importing an ONNX file rewrites its weights, so they stay in host memory.
    Held(HostTensor),
    Stored(Arc<telegpu_hub::Weight>),
}

impl Weight {
    pub fn spec(&self) -> &TensorSpec {
        match self {
            Self::Held(values) => values.spec(),
            Self::Stored(stored) => stored.spec(),
        }
    }

    pub async fn upload(&self, scheduler: &Arc<Scheduler>, owner: &User) -> Result<Arc<DeviceTensor>> {
        let tensor = scheduler.tensor(owner, self.spec().clone())?;
        let completions = match self {
            Self::Held(values) => tensor.fill(owner, std::slice::from_ref(values.bytes())).await?,
            Self::Stored(stored) => {
                let mut completions = vec![tensor.allocate().await];
                for (offset, length) in chunks(0..stored.spec().bytes()) {
                    let stored = stored.clone();
                    let reading =
                        tokio::task::spawn_blocking(move || stored.read(offset..offset + length as u64));
                    let bytes = reading.await.map_err(Error::internal)??;
                    completions.push(tensor.write_chunk(offset, scheduler.slot_with(owner, &[bytes]).await?));
                }
                completions
            }
        };
        wait_for_all(completions).await.map(|_| tensor)
    }
}
