//! Serves `/metrics`, `/healthz` and `/readyz`.

mod snapshot;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use telegpu_runtime::logging;
use telegpu_runtime::settings::Limits;

use crate::listen::serve_http;
use crate::middleware::register_call_counters;
use crate::{Front, bind};

const BUCKET_SECONDS: [f64; 12] = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 1.0, 10.0, 60.0];
/// How often samples are folded into buckets. They would otherwise pile up on a server that nobody scrapes.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);
const STARTING: &str = "the server is starting its devices and loading its models\n";

/// The endpoints answer from the start, since a probe that hangs gets a slow server killed.
pub struct Monitor {
    pub address: SocketAddr,
    state: Arc<Subject>,
}

struct Subject {
    recorder: PrometheusHandle,
    user_metrics: bool,
    front: OnceLock<Arc<Front>>,
}

impl Monitor {
    /// Starts to serve the endpoints. On a server with a users file, the series for each user are left out
    /// unless `user_metrics` is set.
    pub fn start(address: SocketAddr, limits: &Limits, user_metrics: bool) -> Result<Self> {
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
        metrics::gauge!("telegpu_start_time_seconds").set(UNIX_EPOCH.elapsed().unwrap_or_default());
        logging::register_counters();
        register_call_counters(crate::rest::route_names());
        let listener = bind(address, "--http")?;
        let address = listener.local_addr()?;
        tokio::spawn(keep_up(recorder.clone()));
        let state = Arc::new(Subject { recorder, user_metrics, front: OnceLock::new() });
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness));
        serve_http(listener, routes.with_state(state.clone()), limits);
        Ok(Self { address, state })
    }

    /// Reports on the server from now on. Until then, it is not ready.
    pub fn watch(&self, front: &Arc<Front>) {
        self.state.front.get_or_init(|| front.clone());
    }
}

async fn metrics(State(state): State<Arc<Subject>>) -> String {
    let snapshot = match state.front.get() {
        Some(front) => snapshot::render(front, state.user_metrics || !front.users.has_file()).await,
        None => String::new(),
    };
    snapshot + &state.recorder.render()
}

async fn readiness(State(state): State<Arc<Subject>>) -> (StatusCode, String) {
    match state.front.get().map(|front| front.check_ready()) {
        Some(Ok(())) => (StatusCode::OK, "ready\n".to_owned()),
        Some(Err(error)) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
        None => (StatusCode::SERVICE_UNAVAILABLE, STARTING.to_owned()),
    }
}

async fn keep_up(recorder: PrometheusHandle) {
    loop {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        recorder.run_upkeep();
    }
}
