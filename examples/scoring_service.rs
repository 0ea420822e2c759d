//! An HTTP service that scores rows of features on a GPU, and carries on through the server's restarts.
//!
//! `cargo run --example scoring_service [SERVER] [LISTEN]`, and then post `{"rows": [[0.5, ...]]}` to `/score`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use telegpu_client::{
    Call, Client, DType, Dim, Error, Graph, GraphBuilder, GrpcCode, Healing, HostTensor, Options, Reason,
    Result,
};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

const FEATURES: usize = 256;
const HIDDEN: usize = 8192;
const DEADLINE: Duration = Duration::from_millis(500);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut arguments = std::env::args().skip(1);
    let server = arguments.next().unwrap_or_else(|| "127.0.0.1:7171".to_owned());
    let listen = arguments.next().unwrap_or_else(|| "127.0.0.1:8080".to_owned());

    // The weights stay in host memory, since each new lease needs them again.
    let weights = Arc::new([made_up([FEATURES, HIDDEN])?, made_up([HIDDEN, 1])?]);
    let gpu = Options::default().timeout(DEADLINE).max_queued_bytes(32 << 20).connect(server).await?;
    let scorer = gpu.healing(move |gpu| set_up(gpu, weights.clone())).await?;

    let routes = Router::new().route("/score", post(score)).route("/readyz", get(readiness));
    let listener = TcpListener::bind(listen).await?;
    println!("listening on {}", listener.local_addr()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let stop = async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    };
    axum::serve(listener, routes.with_state(scorer.clone())).with_graceful_shutdown(stop).await?;
    Ok(scorer.close().await?)
}

/// Stands in for weights that were read from a file.
fn made_up([rows, columns]: [usize; 2]) -> Result<HostTensor> {
    let values = (0..rows * columns).map(|position| (position % 251) as f32 / 2500.0 - 0.05);
    HostTensor::new([rows, columns], Vec::from_iter(values))
}

/// Runs at the start, and once more after each lost lease.
async fn set_up(gpu: Client, weights: Arc<[HostTensor; 2]>) -> Result<Graph> {
    let builder = GraphBuilder::default();
    let x = builder.input("x", DType::F32, [Dim::from("rows"), FEATURES.into()]);
    let first = builder.bound("first", &gpu.upload(&weights[0])?);
    let second = builder.bound("second", &gpu.upload(&weights[1])?);
    x.matmul(first).relu().matmul(second).output("scores");
    gpu.build_graph(&builder)
}

#[derive(Deserialize)]
struct Rows {
    rows: Vec<Vec<f32>>,
}

#[derive(Serialize)]
struct Scores {
    scores: Vec<f32>,
}

async fn score(
    State(scorer): State<Healing<Graph>>,
    headers: HeaderMap,
    Json(Rows { rows }): Json<Rows>,
) -> Result<Json<Scores>, Failure> {
    if rows.iter().any(|row| row.len() != FEATURES) {
        return Err(Reason::ShapeMismatch.error(format!("each row needs {FEATURES} features")).into());
    }
    let x = HostTensor::new([rows.len(), FEATURES], rows.concat())?;
    let trace = headers.get("traceparent").and_then(|value| value.to_str().ok());
    // One deadline covers the wait for room, the launch, and any wait for a new lease.
    let outputs = scorer.run(|graph| graph.launch().input("x", &x)).traceparent(trace).await?;
    let scores: Vec<f32> = outputs.get("scores")?.to_vec()?;
    if !scores.iter().all(|score| score.is_finite()) {
        return Err(Reason::Overflow.error("a score overflows; scale the features down").into());
    }
    Ok(Json(Scores { scores }))
}

async fn readiness(State(scorer): State<Healing<Graph>>) -> StatusCode {
    if scorer.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

struct Failure(Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(error) = self;
        match error.grpc_code() {
            GrpcCode::InvalidArgument => (StatusCode::BAD_REQUEST, error.to_string()).into_response(),
            GrpcCode::DeadlineExceeded => {
                (StatusCode::GATEWAY_TIMEOUT, "the GPU took too long").into_response()
            }
            _ if error.is_retryable() || error.is_lease_lost() => {
                let seconds = error.retry_after().map_or(1, |wait| wait.as_secs() + 1);
                (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, seconds)], "try again").into_response()
            }
            // The message may name the server, so it goes to the log and not to the caller.
            _ => {
                tracing::error!(%error, "scoring failed");
                StatusCode::INTERNAL_SERVER_ERROR.into_response()
            }
        }
    }
}
