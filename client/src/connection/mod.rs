//! A connection to a server, and the calls that need no lease.

mod bearer;
mod dial;
mod failure;
mod headers;
mod http1;
mod resend;
mod tasks;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;
mod transport;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use telegpu_graph::{Error, Result};
use telegpu_proto::{SERVER_ID_HEADER, TraceParent, http2};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tonic::codegen::http::HeaderMap;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Uri;
use tonic::{Request, Response, Status};

pub(crate) use failure::{PATIENCE, runtime_is_gone};
pub(crate) use headers::Headers;
pub use http1::Http1Dialer;
pub(crate) use tasks::Tasks;
pub use transport::Transport;

use crate::address::{loopback_addresses, parse_address};
use crate::call::{Scope, within};
use crate::credentials::Credentials;
use crate::login;
use crate::owner_token::TokenFile;
use bearer::Bearer;
use dial::Dialer;
use failure::Peer;
use resend::Resending;

pub(crate) type Channel = InterceptedService<Resending, Bearer>;

/// Callers leave this many of a connection's streams to its lease, whose renewals must never wait behind them.
const RESERVED_STREAMS: u32 = 16;

/// A connection to a server. It connects when first used, and again after a loss. Clones share it.
#[derive(Clone)]
pub struct Connection {
    dialer: Arc<Dialer>,
    bearer: Bearer,
    /// The address and the credentials are kept as they were given, since [`Connection::as_owner`] starts from them
    /// again.
    uri: Uri,
    credentials: Arc<Credentials>,
    headers: Arc<HeaderMap>,
    timeout: Option<Duration>,
    has_answered: Arc<AtomicBool>,
    /// Behind a proxy, calls go to the server with this id.
    server_id: Option<AsciiMetadataValue>,
    /// A call waits here for one of the connection's streams, so that the wait is not held against the server.
    streams: Arc<Semaphore>,
    transport: tonic::transport::Channel,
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
        let dialer = Arc::new(Dialer::new(&uri, &uri, credentials)?);
        let (tasks, transport) = Tasks::start(|tasks| dialer.connect_on(tasks));
        Ok(Self {
            dialer,
            bearer: Bearer::new(credentials)?,
            uri,
            credentials: Arc::new(credentials.clone()),
            headers: Arc::default(),
            timeout: None,
            has_answered: Arc::default(),
            server_id: None,
            streams: streams(),
            transport,
            tasks,
        })
    }

    /// Adds a header to every call, such as one that a proxy routes on. A `traceparent` also goes with each command
    /// of a lease. Headers that gRPC or telegpu sets are refused.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let (name, value) = headers::parse(name, value)?;
        Arc::make_mut(&mut self.headers).insert(name, value);
        Ok(self)
    }

    /// Gives each call a deadline this long after its start, unless it has [one of its own](crate::Call::deadline).
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    pub(crate) fn trace(&self) -> Option<TraceParent> {
        TraceParent::parse(self.headers.get(TraceParent::HEADER)?.as_bytes())
    }

    /// Makes a connection with the same settings, on a new socket and the current runtime.
    fn redial(&self, dialer: Arc<Dialer>, bearer: Bearer) -> Self {
        let (tasks, transport) = Tasks::start(|tasks| dialer.connect_on(tasks));
        Self { dialer, bearer, server_id: None, streams: streams(), transport, tasks, ..self.clone() }
    }

    /// Starts over for a new lease. The old socket may lead to a server that stands still, and an owner's token is
    /// no use once its server has restarted.
    pub(crate) fn afresh(&self) -> Result<Self> {
        Ok(self.redial(self.dialer.clone(), Bearer::new(&self.credentials)?))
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
        let dialer = Dialer::new(&self.uri, &target, &self.credentials)?;
        Ok(self.redial(dialer.into(), Bearer::of_owner(&token, file)?))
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
        if self.tasks.have_ended() { runtime_is_gone() } else { self.peer().explain(status) }
    }

    pub(crate) fn unreachable(&self, why: &str) -> Error {
        self.peer().unreachable(why)
    }

    pub(crate) fn no_answer_in(&self, patience: Duration) -> Error {
        self.unreachable(&format!("no answer in {patience:?}"))
    }

    pub(crate) fn channel(&self) -> Channel {
        self.channel_over(self.transport.clone())
    }

    /// Opens another connection to the same server.
    pub(crate) fn sibling(&self) -> Channel {
        self.channel_over(self.dialer.connect())
    }

    fn channel_over(&self, channel: tonic::transport::Channel) -> Channel {
        let resending =
            Resending { channel, headers: self.headers.clone(), has_answered: self.has_answered.clone() };
        InterceptedService::new(resending, self.bearer.clone())
    }

    /// Makes a call that a caller has asked for, with that caller's deadline and trace context.
    pub(crate) async fn call<M, T, F>(
        &self,
        patience: impl Into<Option<Duration>>,
        message: M,
        send: impl FnOnce(Channel, Request<M>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let patience = patience.into();
        let call = async {
            let _stream = self.streams.acquire().await.map_err(Error::internal)?;
            let mut request = self.request(message);
            let Scope { deadline, trace } = Scope::current();
            if let Some(deadline) = deadline {
                request.set_timeout(deadline.saturating_duration_since(Instant::now()));
            }
            if let Some(value) = trace.and_then(|trace| trace.as_str().parse().ok()) {
                request.metadata_mut().insert(TraceParent::HEADER, value);
            }
            self.patiently(patience, send(self.channel(), request)).await
        };
        // These calls have no lease to lose.
        within(self.timeout, call).await.map_err(|error| error.with_lease_lost(false))
    }

    pub(crate) async fn promptly<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        self.patiently(PATIENCE, call).await
    }

    /// Takes a server that gives no answer within `patience` for unreachable.
    pub(crate) async fn patiently<T>(
        &self,
        patience: impl Into<Option<Duration>>,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let call = std::pin::pin!(call);
        let answer = match patience.into() {
            Some(patience) => {
                tokio::time::timeout(patience, call).await.map_err(|_| self.no_answer_in(patience))?
            }
            None => call.await,
        };
        answer.map(Response::into_inner).map_err(|status| self.explain(&status))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", &self.uri)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

fn streams() -> Arc<Semaphore> {
    Arc::new(Semaphore::new((http2::MAX_STREAMS - RESERVED_STREAMS) as usize))
}
