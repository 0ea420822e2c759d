//! The way to one lease on its server.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::chunks::{Reader, request_body, status_in};
use telegpu_proto::http2;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::{RenewLeaseRequest, RenewLeaseResponse};
use tonic::body::Body;
use tonic::codegen::http::header::{CONTENT_TYPE, TE};
use tonic::codegen::http::{self, HeaderValue, Method, Uri, Version};
use tonic::{Request, Status};
use tower::ServiceExt;

use crate::commands::Commands;
use crate::connection::{Channel, Connection, PATIENCE};
use crate::same_host::{LocalSocket, RegionName};

/// What every call for one lease needs.
#[derive(Clone)]
pub struct Route {
    pub connection: Connection,
    pub lease_id: String,
    /// The server's same-host socket, for as long as the lease goes through shared memory.
    local_socket: Arc<Mutex<Option<LocalSocket>>>,
}

impl Route {
    pub fn new(connection: Connection, lease_id: String) -> Self {
        Self { connection, lease_id, local_socket: Arc::default() }
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.connection.request(message)
    }

    pub fn local_socket(&self) -> Option<LocalSocket> {
        self.local_socket.lock().clone()
    }

    /// Sends the lease's commands through a ring from now on, and says whether that worked.
    pub async fn enter_shared_memory(&self, socket: LocalSocket, commands: &Commands) -> bool {
        let Ok(Ok(ring)) = tokio::time::timeout(PATIENCE, socket.open_ring()).await else { return false };
        *self.local_socket.lock() = Some(socket);
        commands.use_ring(Arc::new(ring));
        true
    }

    pub fn leave_shared_memory(&self) -> Option<LocalSocket> {
        self.local_socket.lock().take()
    }

    /// Returns whether the server still shares this region, which it does not once the lease has been dormant.
    pub fn shares(&self, region: &RegionName) -> bool {
        self.local_socket.lock().as_ref() == Some(&region.socket)
    }

    /// Starts a call whose messages are framed by the caller, and whose answers are read without tonic's codec.
    pub async fn call(
        &self,
        channel: &Channel,
        path: &'static str,
        frames: impl Stream<Item = Bytes> + Send + 'static,
        max_message_bytes: usize,
    ) -> Result<Reader> {
        let mut request = http::Request::new(request_body(frames));
        *request.headers_mut() = self.request(()).into_parts().0.into_headers();
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(path);
        *request.version_mut() = Version::HTTP_2;
        let explain = |status| self.connection.explain(&status);
        let response = channel.clone().oneshot(request).await;
        let response = response.map_err(|error| explain(Status::from_error(error.into())))?;
        status_in(response.headers()).transpose().map_err(explain)?;
        Ok(Reader::new(Body::new(response.into_body()), max_message_bytes))
    }

    pub async fn renew(&self) -> Result<RenewLeaseResponse> {
        let request = self.request(RenewLeaseRequest { lease_id: self.lease_id.clone() });
        self.connection.promptly(self.service().renew_lease(request)).await
    }

    /// Returns once a renewal gets no answer. A server that stands still closes no socket, and a proxy answers its pings.
    pub async fn silence(&self) -> Error {
        let watch = async {
            loop {
                tokio::time::sleep(http2::KEEP_ALIVE).await;
                let start = Instant::now();
                let mut renewal = self.renew().await;
                // A connection that was closed while this program slept fails at once, and says nothing of the server.
                if renewal.is_err() && start.elapsed() < PATIENCE {
                    renewal = self.renew().await;
                }
                match renewal {
                    Err(error) if error.reason() == Reason::Unreachable => return error,
                    _ => {}
                }
            }
        };
        // `FuturesUnordered` gives the future a waker of its own, so it is not polled along with every reply.
        FuturesUnordered::from_iter([watch]).select_next_some().await
    }

    pub fn service(&self) -> LeaseServiceClient<Channel> {
        LeaseServiceClient::new(self.connection.channel())
    }
}
