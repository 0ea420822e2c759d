//! Serves `/metrics`, `/healthz` and `/readyz`.

mod snapshot;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::listen::serve_http;
use crate::{Front, bind};

const BUCKET_SECONDS: [f64; 12] = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 1.0, 10.0, 60.0];
/// How often samples are folded into buckets. They would otherwise pile up on a server that nobody scrapes.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub struct Monitor {
    listener: TcpListener,
    recorder: PrometheusHandle,
}

impl Monitor {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
        metrics::gauge!("telegpu_start_time_seconds").set(UNIX_EPOCH.elapsed().unwrap_or_default());
        Ok(Self { listener: bind(address, "--http")?, recorder })
    }

    /// Starts to serve the endpoints. On a server with a users file, the series for each user are left out
    /// unless `user_metrics` is set.
    pub fn serve(self, front: Arc<Front>, user_metrics: bool) -> Result<SocketAddr> {
        let address = self.listener.local_addr()?;
        tokio::spawn(keep_up(self.recorder.clone()));
        let limits = front.limits;
        let shows_users = user_metrics || !front.users.has_file();
        let recorder = self.recorder;
        let scraped = front.clone();
        let metrics =
            move || async move { snapshot::render(&scraped, shows_users).await + &recorder.render() };
        let readiness = move || async move {
            match front.check_ready() {
                Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
            }
        };
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness));
        serve_http(self.listener, routes, &limits);
        Ok(address)
    }
}

async fn keep_up(recorder: PrometheusHandle) {
    loop {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        recorder.run_upkeep();
    }
}
