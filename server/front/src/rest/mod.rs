//! The routes that take JSON over HTTP, on the gRPC port: OpenAI's, text-embeddings-inference's, and the Open Inference
//! Protocol's.
//!
//! They share gRPC's middleware. So a failure is a gRPC status at first, and is then put into its route's own format.

mod body;
mod browser;
mod failure;
mod inputs;
mod openai;
mod reply;
mod tei;
mod v2;

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use telegpu_graph::{Quoted, Reason};

use crate::Front;
use crate::middleware::{RestRoute, around_rest};
use failure::{Answer, Dialect, Failure};

/// Health probes and proxies have no token.
const OPEN_TO_ALL: [&str; 3] = ["/health", "/v2/health/live", "/v2/health/ready"];
const OPENAPI: &str = include_str!("openapi.json");

static PATHS: LazyLock<Vec<&str>> = LazyLock::new(|| table().into_iter().map(|(path, _)| path).collect());

/// `openapi.json` describes each of these.
fn table() -> Vec<(&'static str, MethodRouter<Arc<Front>>)> {
    vec![
        ("/v1/embeddings", post(openai::embeddings)),
        ("/v1/models", get(openai::models)),
        ("/v1/models/{model}", get(openai::model)),
        ("/", post(tei::any)),
        ("/embeddings", post(openai::embeddings)),
        ("/embed", post(tei::embed)),
        ("/rerank", post(tei::rerank)),
        ("/predict", post(tei::predict)),
        ("/tokenize", post(tei::tokenize)),
        ("/info", get(tei::info)),
        ("/health", get(readiness)),
        ("/v2", get(v2::server_metadata)),
        ("/v2/health/live", get(())),
        ("/v2/health/ready", get(readiness)),
        ("/v2/models/stats", get(v2::all_statistics)),
        ("/v2/models/{model}", get(v2::metadata)),
        ("/v2/models/{model}/config", get(v2::config)),
        ("/v2/models/{model}/infer", post(v2::infer)),
        ("/v2/models/{model}/ready", get(v2::readiness)),
        ("/v2/models/{model}/stats", get(v2::statistics)),
        ("/v2/models/{model}/versions/{version}", get(v2::metadata)),
        ("/v2/models/{model}/versions/{version}/config", get(v2::config)),
        ("/v2/models/{model}/versions/{version}/infer", post(v2::infer)),
        ("/v2/models/{model}/versions/{version}/ready", get(v2::readiness)),
        ("/v2/models/{model}/versions/{version}/stats", get(v2::statistics)),
        ("/v2/repository/index", post(v2::index)),
        ("/v2/repository/models/{model}/load", post(v2::load)),
        ("/v2/repository/models/{model}/unload", post(v2::unload)),
        ("/openapi.json", get(async || reply::whole(reply::JSON, OPENAPI.into()))),
    ]
}

/// `address` is the one that the server listens on.
pub fn routes(front: &Arc<Front>, address: SocketAddr) -> Router {
    let routes = table().into_iter().fold(Router::new(), |routes, (path, route)| routes.route(path, route));
    let mut routes =
        routes.fallback(not_found).method_not_allowed_fallback(wrong_method).with_state(front.clone());
    if !front.users.has_file() {
        let is_only_local = address.ip().is_loopback() && front.tls.is_none();
        routes = routes.layer(from_fn_with_state(is_only_local, browser::refuse_web_pages));
    }
    around_rest(routes, front).layer(from_fn(translate))
}

/// Gives the names under which the routes' calls are counted.
pub fn route_names() -> impl Iterator<Item = &'static str> {
    PATHS.iter().copied()
}

/// Names the route for the layers below, and writes their failures as the route's callers expect them.
async fn translate(mut request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let name = route_names().find(|&path| Some(path) == matched).unwrap_or("other");
    let dialect = Dialect::of(request.uri().path());
    request.extensions_mut().insert(RestRoute { name, needs_token: !OPEN_TO_ALL.contains(&name) });
    dialect.rewrite(next.run(request).await)
}

async fn readiness(State(front): State<Arc<Front>>) -> Answer {
    // The cause may name a model, and this route needs no token.
    let unready = Reason::DeviceUnavailable.error("the server is not ready; its log says why");
    Ok(front.check_ready().map_err(|_| unready)?.into_response())
}

async fn not_found(uri: Uri) -> Failure {
    let problem =
        format!("there is no route {}; /openapi.json lists them, and gRPC needs HTTP/2", Quoted(uri.path()));
    Failure::with_status(StatusCode::NOT_FOUND, Reason::InvalidRequest.error(problem))
}

async fn wrong_method(request: Request) -> Failure {
    let method = request.method();
    let problem =
        format!("this route does not take {}; /openapi.json says what it takes", Quoted(method.as_str()));
    Failure::with_status(StatusCode::METHOD_NOT_ALLOWED, Reason::InvalidRequest.error(problem))
}
