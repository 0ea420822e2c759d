//! [`Client`], which holds a lease on a device.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;
use telegpu_graph::{DType, HostTensor, IntoShape, Reason, Result, TensorSpec};
#[cfg(feature = "onnx")]
use telegpu_onnx::Model;
use tokio::sync::watch;

use crate::lease::Lease;
use crate::{
    BoundGraph, Connection, DownloadedBytes, Gemm, Graph, HostBuffer, Operand, Options, Progress, Tensor,
    Transport,
};

/// A lease on one device of a server. Clones share it.
///
/// A background task renews the lease and reconnects after a loss, so the runtime must keep running.
/// The lease closes when the last clone, tensor, graph and pending reply are gone.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    lease: RwLock<Arc<Lease>>,
    options: Options,
    /// When the latest attempt to reopen ended, and how. It is locked during an attempt.
    reopened: tokio::sync::Mutex<Option<(Instant, Result<()>)>>,
    /// This announces each call of `close`, which healing must not take for a loss.
    closings: watch::Sender<()>,
}

impl Options {
    /// Opens a lease. It takes an address as [`Connection::new`] does.
    pub async fn connect(self, address: impl AsRef<str>) -> Result<Client> {
        Client::open(self.connection_to(address.as_ref())?, self).await
    }
}

impl Client {
    pub(crate) async fn open(connection: Connection, options: Options) -> Result<Self> {
        let lease = RwLock::new(Lease::open(connection, &options).await?);
        Ok(Self(Arc::new(Shared {
            lease,
            options,
            reopened: Default::default(),
            closings: Default::default(),
        })))
    }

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
        let lease = self.lease();
        lease.commands.check_room(values.spec().bytes())?;
        Tensor::upload(&lease, values)
    }

    /// Starts to upload a tensor that need not fit in memory. `read` gives the values at a range of row-major positions. It is
    /// called in any order and from several threads, and its error becomes the tensor's.
    pub fn upload_with(
        &self,
        spec: TensorSpec,
        read: impl Fn(std::ops::Range<u64>) -> Result<HostTensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let lease = self.lease();
        lease.commands.check_room(spec.bytes())?;
        Tensor::upload_with(&lease, spec, read)
    }

    /// Makes zeroed memory to build a tensor in, or to download one into. On the server's own machine the device
    /// reaches it directly. Making a buffer takes far longer than filling it, so keep it.
    pub async fn buffer(&self, dtype: DType, shape: impl IntoShape) -> Result<HostBuffer> {
        HostBuffer::new(&self.lease(), TensorSpec::new(dtype, shape)?).await
    }

    /// Copies a buffer's values to the device. The buffer can be filled again when this returns.
    pub async fn upload_from(&self, buffer: &HostBuffer) -> Result<Tensor> {
        let lease = self.lease();
        let start = || {
            let tensor = Tensor::upload_from(&lease, buffer)?;
            Ok(async { tensor.ready().await.map(|()| tensor) })
        };
        let was_shared = buffer.is_shared();
        match lease.call(buffer.spec.bytes(), start).await {
            // The lease has been dormant meanwhile, so the bytes must take another way.
            Err(cause)
                if cause.reason() == Reason::TransferIncomplete && was_shared && !buffer.is_shared() =>
            {
                lease.call(buffer.spec.bytes(), start).await
            }
            outcome => outcome,
        }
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

    /// Says how the lease's commands and tensors travel.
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
        let lease = self.lease();
        lease.within(lease.commands.drain(newest)).await
    }

    /// Fails if the queue is at one of its bounds, as a method that only queues then may.
    pub fn check_room(&self) -> Result<()> {
        self.lease().commands.check_room(u64::MAX)
    }

    /// Waits until the queue is within [its bounds](Options::max_queued_commands). A loop that only queues awaits
    /// this before each step.
    pub async fn room(&self) -> Result<()> {
        let lease = self.lease();
        if lease.commands.has_room(u64::MAX) {
            return Ok(());
        }
        lease.within(lease.commands.room(u64::MAX)).await.map(drop)
    }

    /// Takes a new lease for every clone, if the present one is [lost](crate::Error::is_lease_lost), or if its
    /// server or worker does not respond and another does. Tensors and graphs do not carry over.
    ///
    /// A lease that works is kept, so any number of tasks may call this for one loss.
    /// [`healing`](Self::healing) also makes the tensors and graphs again, once for all of them.
    pub async fn reopen(&self) -> Result<()> {
        let arrived = Instant::now();
        let mut latest = self.0.reopened.lock().await;
        if let Some((_, outcome)) = latest.as_ref().filter(|(end, _)| *end > arrived) {
            return outcome.clone();
        }
        let outcome = self.replace_unless_working().await;
        *latest = Some((Instant::now(), outcome.clone()));
        outcome
    }

    async fn replace_unless_working(&self) -> Result<()> {
        let old = self.lease();
        let Err(trouble) = old.check().await else { return Ok(()) };
        let new = Lease::open(old.route.connection.afresh()?, &self.0.options).await?;
        // A server that was only paused, or has restarted with its state, answers again and still has the old lease.
        if new.server_name() == old.server_name() && old.check().await.is_ok() {
            return Ok(());
        }
        *self.0.lease.write() = new;
        if !trouble.is_lease_lost() {
            let problem = format!("the lease was given up for a new one ({trouble}); upload again");
            old.commands.end(Reason::LeaseExpired.error(problem));
            tokio::spawn(async move { old.close().await });
        }
        Ok(())
    }

    /// Closes the lease now, for every clone, and drops its queued work. It also ends [healing](Self::healing).
    ///
    /// A program that exits without this leaves its tensors on the device until the lease lapses.
    pub async fn close(self) -> Result<()> {
        self.0.closings.send_replace(());
        self.lease().close().await
    }

    pub(crate) fn closings(&self) -> watch::Receiver<()> {
        self.0.closings.subscribe()
    }

    pub(crate) fn lease(&self) -> Arc<Lease> {
        self.0.lease.read().clone()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lease = self.lease();
        f.debug_struct("Client")
            .field("server", &lease.route.connection.address())
            .field("device", &lease.terms.device)
            .field("queued", &self.queued())
            .finish_non_exhaustive()
    }
}
