//! What the front needs of the doctor, which knows CUDA and so lives in another crate.

use telegpu_proto::v1::{ExamineMachineResponse, Finding, Library};

/// The doctor's services to the front. In its methods, `has_stale_files` says that a changed users file or
/// certificate does not load, which only the front knows.
#[tonic::async_trait]
pub trait Doctor: Send + Sync {
    /// Returns the name of the back end, such as `cuda`.
    fn backend(&self) -> &'static str;

    fn libraries(&self) -> Vec<Library>;

    /// Returns what is known to be wrong, without running anything.
    fn findings(&self, has_stale_files: bool) -> Vec<Finding>;

    /// Runs the self-test on the server's devices.
    async fn examine(&self, has_stale_files: bool) -> ExamineMachineResponse;

    async fn telemetry(&self) -> Vec<Reading>;
}

/// One of a card's sensors, as a gauge.
pub struct Reading {
    pub uuid: String,
    pub metric: &'static str,
    pub value: f64,
}
