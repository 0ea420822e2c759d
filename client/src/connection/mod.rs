//! A connection to a server, and the calls that need no lease.

mod bearer;
mod failure;
mod resend;
mod tasks;
mod tls;
mod transport;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use telegpu_graph::{Error, Result};
use telegpu_proto::socket::PolledSocket;
use telegpu_proto::v1::diagnostics_service_client::DiagnosticsServiceClient;
use telegpu_proto::v1::usage_service_client::UsageServiceClient;
use telegpu_proto::v1::{
    EndLeaseRequest, ExamineMachineRequest, GetServerInfoRequest, GetUsageRequest, ListDevicesRequest,
};
use telegpu_proto::{SERVER_ID_HEADER, http2};
use tokio::net::TcpStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Uri};
use tonic::{Request, Response, Status};
use tower::ServiceExt;

pub(crate) use tasks::Tasks;
pub use transport::Transport;

use crate::address::{loopback_addresses, parse_address};
use crate::credentials::Credentials;
use crate::diagnostics::{Device, Finding, MachineReport, ServerInfo, Usage};
use crate::login;
use crate::owner_token::TokenFile;
use bearer::Bearer;
use failure::Peer;
use resend::Resending;

pub(crate) type Channel = InterceptedService<Resending, Bearer>;

/// The doctor may take this long, since several stages of its self-test may each run into their own limit.
const EXAMINATION_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a server may take to answer a call that does no work.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

/// A connection to a server. It connects when first used, and again after a loss.
#[derive(Clone, Debug)]
pub struct Connection {
    endpoint: Endpoint,
    bearer: Bearer,
    /// The address and the credentials are kept as they were given, since [`Connection::as_owner`] starts from them
    /// again.
    uri: Uri,
    credentials: Arc<Credentials>,
    has_answered: Arc<AtomicBool>,
    /// Behind a proxy, calls go to the server with this id.
    server_id: Option<AsciiMetadataValue>,
    pub(crate) channel: Channel,
    pub(crate) tasks: Tasks,
}

impl Connection {
    /// Connects with the credentials of the environment or the saved login. Call it within a tokio runtime.
    ///
    /// `HOST:PORT` means plain text on loopback and TLS elsewhere; `http://` or `https://` says it outright.
    pub fn new(address: &str) -> Result<Self> {
        let login = login::find(address)?;
        Self::with(&login.server, &login.credentials)
    }

    /// Connects with these credentials, and ignores the environment and the saved login.
    pub fn with(address: &str, credentials: &Credentials) -> Result<Self> {
        let uri = parse_address(address)?;
        Self::open(uri.clone(), uri, Arc::new(credentials.clone()), Bearer::new(credentials)?)
    }

    /// Connects to `target`, and expects the certificate of the host in `uri`.
    fn open(uri: Uri, target: Uri, credentials: Arc<Credentials>, bearer: Bearer) -> Result<Self> {
        let mut endpoint = Endpoint::from(target)
            .connect_timeout(PATIENCE)
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::MAX_FRAME)
            .http2_keep_alive_interval(http2::KEEP_ALIVE)
            .keep_alive_while_idle(true);
        if uri.scheme_str() == Some("https") {
            endpoint = tls::enable(endpoint, &uri, &credentials)?;
        }
        let has_answered = Arc::default();
        let (tasks, transport) = Tasks::start(|tasks| connect_on(tasks, &endpoint));
        let channel = channel(transport, &bearer, &has_answered);
        Ok(Self { endpoint, bearer, uri, credentials, has_answered, server_id: None, channel, tasks })
    }

    /// Returns the connection for acting as an admin or running kernels. If this account runs the server with
    /// no users file, it is a new one that shows the owner's token, and otherwise it is this one.
    ///
    /// The token never travels on a socket that is older than its server, or that leads to another loopback
    /// address, since another account could be at the far end of either.
    pub(crate) fn as_owner(&self) -> Result<Self> {
        let candidates =
            if self.credentials.wants_owner_token() { loopback_addresses(&self.uri) } else { Vec::new() };
        let found = candidates.into_iter().find_map(|address| Some((address, TokenFile::find(address)?)));
        let Some((address, (token, file))) = found else { return Ok(self.clone()) };
        let target = parse_address(&format!("{}://{address}", self.uri.scheme_str().unwrap_or_default()))?;
        let bearer = Bearer::of_owner(&token, file)?;
        Self::open(self.uri.clone(), target, self.credentials.clone(), bearer)
    }

    /// Lets a proxy pick any server for each call. The connection of a [`Client`](crate::Client) otherwise asks its
    /// lease's server.
    pub fn for_any_server(self) -> Self {
        Self { server_id: None, ..self }
    }

    pub(crate) fn for_server(self, id: &str) -> Result<Self> {
        let id = id.parse().map_err(|_| self.unreachable("its id is not fit for a header"))?;
        Ok(Self { server_id: Some(id), ..self })
    }

    /// Makes a request that a proxy takes to this connection's own server, if it has one.
    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if let Some(id) = &self.server_id {
            request.metadata_mut().insert(SERVER_ID_HEADER, id.clone());
        }
        request
    }

    pub async fn server_info(&self) -> Result<ServerInfo> {
        self.promptly(
            DiagnosticsServiceClient::new(self.channel.clone())
                .get_server_info(self.request(GetServerInfoRequest {})),
        )
        .await
    }

    pub async fn devices(&self) -> Result<Vec<Device>> {
        let listed = self
            .promptly(
                DiagnosticsServiceClient::new(self.channel.clone())
                    .list_devices(self.request(ListDevicesRequest {})),
            )
            .await;
        Ok(listed?.devices)
    }

    /// Runs the doctor on the server's machine, which takes seconds.
    pub async fn examine(&self) -> Result<(MachineReport, Vec<Finding>)> {
        let mut service = DiagnosticsServiceClient::new(self.channel.clone());
        let examined = self
            .within(EXAMINATION_TIMEOUT, service.examine_machine(self.request(ExamineMachineRequest {})))
            .await?;
        Ok((examined.report.unwrap_or_default(), examined.findings))
    }

    /// Returns every user's totals, and the leases that this user may see.
    pub async fn usage(&self) -> Result<Usage> {
        self.promptly(
            UsageServiceClient::new(self.channel.clone()).get_usage(self.request(GetUsageRequest {})),
        )
        .await
    }

    /// Ends a lease, by its number in [`usage`](Self::usage). Only an admin may end another user's.
    pub async fn end_lease(&self, number: u64) -> Result<()> {
        self.promptly(
            UsageServiceClient::new(self.as_owner()?.channel)
                .end_lease(self.request(EndLeaseRequest { number })),
        )
        .await
        .map(drop)
    }

    /// Returns the server's address as `HOST:PORT`.
    pub fn address(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }

    /// Says how calls travel. Only a lease goes through shared memory.
    pub fn transport(&self) -> Transport {
        if self.uses_tls() { Transport::Tls } else { Transport::Tcp }
    }

    fn uses_tls(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    fn peer(&self) -> Peer<'_> {
        Peer {
            address: self.address(),
            uses_tls: self.uses_tls(),
            has_answered: self.has_answered.load(Relaxed),
        }
    }

    /// Turns a failed call's status into an error that names its cause and remedy.
    pub(crate) fn explain(&self, status: &Status) -> Error {
        self.peer().explain(status)
    }

    pub(crate) fn unreachable(&self, why: &str) -> Error {
        self.peer().unreachable(why)
    }

    pub(crate) fn no_answer_in(&self, patience: Duration) -> Error {
        self.unreachable(&format!("no answer in {patience:?}"))
    }

    /// Opens another connection to the same server.
    pub(crate) fn sibling(&self) -> Channel {
        channel(self.endpoint.connect_lazy(), &self.bearer, &self.has_answered)
    }

    pub(crate) async fn promptly<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        self.within(PATIENCE, call).await
    }

    pub(crate) async fn within<T>(
        &self,
        patience: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        match tokio::time::timeout(patience, call).await {
            Ok(answer) => answer.map(Response::into_inner).map_err(|status| self.explain(&status)),
            Err(_) => Err(self.no_answer_in(patience)),
        }
    }
}

/// Makes a connection that runs on these tasks, and whose socket they watch.
fn connect_on(tasks: &Tasks, endpoint: &Endpoint) -> tonic::transport::Channel {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(PATIENCE));
    let endpoint = endpoint.clone().executor(tasks.clone());
    let tasks = tasks.clone();
    endpoint.connect_with_connector_lazy(connector.map_response(move |stream: TokioIo<TcpStream>| {
        let socket = PolledSocket::new(stream.into_inner());
        tasks.watch(socket.watcher());
        TokioIo::new(socket)
    }))
}

fn channel(transport: tonic::transport::Channel, bearer: &Bearer, has_answered: &Arc<AtomicBool>) -> Channel {
    let resending = Resending { channel: transport, has_answered: has_answered.clone() };
    InterceptedService::new(resending, bearer.clone())
}
