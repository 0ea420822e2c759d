//! Opens the sockets of a connection, with or without TLS.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use telegpu_graph::Result;
use telegpu_proto::http2;
use telegpu_proto::socket::PolledSocket;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::transport::{Channel, Endpoint, Uri};
use tower::{BoxError, ServiceExt, service_fn};

use super::failure::PATIENCE;
use super::tasks::Tasks;
use super::tls::Tls;
use crate::address::parse_address;
use crate::credentials::Credentials;

/// Each call that has queued up behind an attempt would make one of its own. After a timeout, those fail at once
/// for this long.
const TIMEOUT_STANDS: Duration = Duration::from_millis(100);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Socket for T {}

pub struct Dialer {
    /// Its own address says `http`, since tonic must not add TLS.
    endpoint: Endpoint,
    tls: Option<Tls>,
    latest_timeout: Mutex<Option<Instant>>,
}

impl Dialer {
    /// Connects to `target`, and expects the certificate of the host in `uri`.
    pub fn new(uri: &Uri, target: &Uri, credentials: &Credentials) -> Result<Self> {
        Self::for_protocol(uri, target, credentials, "h2")
    }

    pub fn for_protocol(uri: &Uri, target: &Uri, credentials: &Credentials, protocol: &str) -> Result<Self> {
        let authority = target.authority().map_or("", |authority| authority.as_str());
        let endpoint = Endpoint::from(parse_address(&format!("http://{authority}"))?)
            .origin(target.clone())
            .initial_stream_window_size(http2::STREAM_WINDOW)
            .initial_connection_window_size(http2::CONNECTION_WINDOW)
            .max_frame_size(http2::MAX_FRAME)
            .http2_keep_alive_interval(http2::KEEP_ALIVE)
            .keep_alive_while_idle(true);
        let tls =
            (uri.scheme_str() == Some("https")).then(|| Tls::new(uri, credentials, protocol)).transpose()?;
        Ok(Self { endpoint, tls, latest_timeout: Mutex::default() })
    }

    /// Makes a connection that runs on the current runtime.
    pub fn connect(self: &Arc<Self>) -> Channel {
        self.channel(&self.endpoint, |socket| socket)
    }

    /// Makes a connection that runs on these tasks, and whose socket they watch.
    pub fn connect_on(self: &Arc<Self>, tasks: &Tasks) -> Channel {
        let endpoint = self.endpoint.clone().executor(tasks.clone());
        let tasks = tasks.clone();
        self.channel(&endpoint, move |stream| {
            let socket = PolledSocket::new(stream);
            tasks.watch(socket.watcher());
            socket
        })
    }

    /// Opens a socket on which nothing has been said yet.
    pub async fn socket(self: Arc<Self>) -> Result<TokioIo<Box<dyn Socket>>, BoxError> {
        let uri = self.endpoint.uri().clone();
        self.dial(uri, |socket| socket).await
    }

    fn channel<S: Socket>(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        wrap: impl Fn(TcpStream) -> S + Clone + Send + 'static,
    ) -> Channel {
        let dialer = self.clone();
        endpoint.connect_with_connector_lazy(service_fn(move |uri| dialer.clone().dial(uri, wrap.clone())))
    }

    async fn dial<S: Socket>(
        self: Arc<Self>,
        uri: Uri,
        wrap: impl FnOnce(TcpStream) -> S,
    ) -> Result<TokioIo<Box<dyn Socket>>, BoxError> {
        let timed_out =
            || io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {PATIENCE:?}")).into();
        if self.latest_timeout.lock().is_some_and(|time| time.elapsed() < TIMEOUT_STANDS) {
            return Err(timed_out());
        }
        let connecting = async {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            // The connector divides this among a name's addresses.
            connector.set_connect_timeout(Some(PATIENCE));
            let socket = wrap(connector.oneshot(uri).await?.into_inner());
            let socket: Box<dyn Socket> = match &self.tls {
                Some(tls) => Box::new(tls.handshake(socket).await?),
                None => Box::new(socket),
            };
            Ok(TokioIo::new(socket))
        };
        tokio::time::timeout(PATIENCE, connecting).await.unwrap_or_else(|_| {
            *self.latest_timeout.lock() = Some(Instant::now());
            Err(timed_out())
        })
    }
}
