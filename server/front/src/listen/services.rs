//! Tells the gRPC calls on a port from its other HTTP requests.

use std::convert::Infallible;
use std::task::{Context, Poll};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Request, Version};
use axum::response::Response;
use axum::routing::future::RouteFuture;
use tonic::body::Body;
use tower::Service;

#[derive(Clone)]
pub struct Services {
    pub grpc: Router,
    pub rest: Router,
}

impl Service<Request<Body>> for Services {
    type Response = Response;
    type Error = Infallible;
    type Future = RouteFuture<Infallible>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    /// No web page can make a request that passes for gRPC. Without TLS a browser has no HTTP/2, and with it a
    /// page needs the server's consent to send that content type.
    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let is_grpc = request.version() == Version::HTTP_2
            && request
                .headers()
                .get(CONTENT_TYPE)
                .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        if is_grpc { self.grpc.call(request) } else { self.rest.call(request) }
    }
}
