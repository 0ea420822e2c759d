//! [`Client`], which holds a lease on a device, and the options for getting one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use telegpu_graph::{DType, HostTensor, Result, TensorSpec};
#[cfg(feature = "onnx")]
use telegpu_onnx::Model;
use telegpu_proto::v1::OpenLeaseRequest;

use crate::lease::Lease;
use crate::{
    BoundGraph, Connection, Credentials, DownloadedBytes, Gemm, Graph, HostBuffer, Operand, Progress, Tensor,
    Transport,
};

/// The settings for connecting to a server.
#[derive(Clone, Debug, Default)]
pub struct Options {
    device: Option<u32>,
    own_kernels: bool,
    credentials: Option<Credentials>,
    spin: Option<Duration>,
    same_host: Option<bool>,
}

impl Options {
    /// Picks the device to hold. By default, or with `None`, the server picks the one with the most room.
    pub fn device(mut self, index: impl Into<Option<u32>>) -> Self {
        self.device = index.into();
        self
    }

    /// Allows graphs with your own kernels. The lease gets a worker process to itself, which takes
    /// about a second to start.
    pub fn own_kernels(mut self, are_allowed: bool) -> Self {
        self.own_kernels = are_allowed;
        self
    }

    /// Uses these credentials in place of those of the environment and the saved login.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = Some(credentials);
        self
    }

    /// Sets how long to poll for a reply before sleeping, as long as replies come that quickly. The default
    /// is 1 ms, and no polling with fewer than 4 cores.
    pub fn spin(mut self, limit: Duration) -> Self {
        self.spin = Some(limit);
        self
    }

    /// Sets whether to go through shared memory when the server is on this machine. By default it does,
    /// unless `TELEGPU_NO_SAME_HOST` is 1.
    pub fn same_host(mut self, is_used: bool) -> Self {
        self.same_host = Some(is_used);
        self
    }

    async fn lease(&self, connection: Connection) -> Result<Arc<Lease>> {
        let connection = if self.own_kernels { connection.as_owner()? } else { connection };
        let request = OpenLeaseRequest { device_index: self.device, own_kernels: self.own_kernels };
        let is_true =
            |value: String| ["1", "true", "yes", "on", "y", "t"].contains(&value.to_lowercase().as_str());
        let same_host =
            self.same_host.unwrap_or_else(|| !std::env::var("TELEGPU_NO_SAME_HOST").is_ok_and(is_true));
        Lease::open(connection, request, self.spin.unwrap_or_else(crate::spin::default_limit), same_host)
            .await
    }

    pub async fn connect(self, address: impl AsRef<str>) -> Result<Client> {
        let address = address.as_ref();
        let connection = match &self.credentials {
            Some(given) => Connection::with(address, given)?,
            None => Connection::new(address)?,
        };
        let lease = self.lease(connection).await?;
        Ok(Client { lease: Arc::new(RwLock::new(lease)), options: self })
    }
}

/// A lease on one device of a server. Clones share it.
///
/// A background task renews the lease and reconnects after a loss, so the runtime must keep running.
/// The lease closes when the last clone, tensor, graph and pending reply are gone.
#[derive(Clone)]
pub struct Client {
    lease: Arc<RwLock<Arc<Lease>>>,
    options: Options,
}

impl Client {
    /// Takes an address as [`Connection::new`] does. See [`Options`] for more.
    pub async fn connect(address: impl AsRef<str>) -> Result<Self> {
        Options::default().connect(address).await
    }

    /// Connects to the server of `TELEGPU_SERVER`, else the one that `telegpu login` saved.
    pub async fn connect_default() -> Result<Self> {
        Self::connect(crate::login::default_server()?).await
    }

    /// Starts to put together `alpha · A · B + beta · C`, for operands here or on the device.
    pub fn gemm(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Gemm {
        Gemm::new(self.lease(), a.into(), b.into())
    }

    /// Starts to copy a tensor of any size to the device. It can be used at once.
    pub fn upload(&self, values: &HostTensor) -> Result<Tensor> {
        Tensor::upload(&self.lease(), values)
    }

    /// Starts to upload a tensor that need not fit in memory. `read` gives the values at a range of row-major positions. It is
    /// called in any order and from several threads, and its error becomes the tensor's.
    pub fn upload_with(
        &self,
        spec: TensorSpec,
        read: impl Fn(std::ops::Range<u64>) -> Result<HostTensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        Tensor::upload_with(&self.lease(), spec, read)
    }

    /// Makes zeroed memory to build a tensor in, or to download one into. On the server's own machine the device
    /// reaches it directly. Making a buffer takes far longer than filling it, so keep it.
    pub async fn buffer(&self, dtype: DType, shape: impl Into<Vec<u64>>) -> Result<HostBuffer> {
        HostBuffer::new(&self.lease(), TensorSpec::new(dtype, shape)?).await
    }

    /// Copies a buffer's values to the device. The buffer can be filled again when this returns.
    pub async fn upload_from(&self, buffer: &HostBuffer) -> Result<Tensor> {
        let tensor = Tensor::upload_from(&self.lease(), buffer)?;
        tensor.ready().await?;
        Ok(tensor)
    }

    /// Takes over the memory that a large result was downloaded into, so that it can be written without a copy.
    ///
    /// The values come back as the error if a clone shares them, or if they came in another way.
    pub fn reclaim(&self, values: HostTensor) -> std::result::Result<DownloadedBytes, bytes::Bytes> {
        let bytes = values.bytes().clone();
        drop(values);
        self.lease().transfers.reclaim(bytes)
    }

    /// Checks a graph, and sends it to the server. The graph can be launched at once.
    pub fn build_graph(&self, graph: impl Into<BoundGraph>) -> Result<Graph> {
        let BoundGraph { definition, bindings } = graph.into();
        Graph::create(self.lease(), definition, bindings)
    }

    /// Uploads a model's weights, and builds its graph with them bound. [`Model::from_onnx`] reads a model.
    #[cfg(feature = "onnx")]
    pub fn load_model(&self, model: &Model) -> Result<Graph> {
        let weights = model.weights.iter().map(|(name, values)| Ok((name.clone(), self.upload(values)?)));
        self.build_graph(BoundGraph::new(model.definition.clone(), weights.collect::<Result<_>>()?))
    }

    /// Returns the device's label, such as `cuda:0` or `cpu:0`.
    pub fn device(&self) -> String {
        self.lease().terms.device.clone()
    }

    /// Returns the name that the device reports for itself.
    pub fn device_name(&self) -> String {
        self.lease().terms.device_name.clone()
    }

    pub fn transport(&self) -> Transport {
        let route = &self.lease().route;
        match route.local_socket() {
            Some(_) => Transport::SharedMemory,
            None => route.connection.transport(),
        }
    }

    /// Returns the connection, for diagnostics and served models. Behind a proxy, its calls go to the lease's
    /// own server.
    pub fn connection(&self) -> Connection {
        self.lease().route.connection.clone()
    }

    /// Says how far this lease's chunked uploads and downloads have come, all together.
    pub fn progress(&self) -> Progress {
        self.lease().transfers.progress()
    }

    /// Counts the commands that the server has not answered yet.
    pub fn queued(&self) -> usize {
        self.lease().commands.unanswered()
    }

    /// Waits for the commands queued so far, less the `newest`. It fails only if the server or the lease is
    /// lost, since a command's own failure shows in what depends on it.
    pub async fn drain(&self, newest: usize) -> Result<()> {
        self.lease().commands.drain(newest).await
    }

    /// Takes a new lease, as is needed after `WorkerLost` or `LeaseExpired`. Tensors and graphs do not carry over.
    pub async fn reopen(&self) -> Result<()> {
        let lease = self.options.lease(self.connection().for_any_server()).await?;
        *self.lease.write() = lease;
        Ok(())
    }

    /// Closes the lease now, for every clone, and drops its queued work.
    ///
    /// A program that exits without this leaves its tensors on the device until the lease expires.
    pub async fn close(self) -> Result<()> {
        self.lease().close().await
    }

    fn lease(&self) -> Arc<Lease> {
        self.lease.read().clone()
    }
}
