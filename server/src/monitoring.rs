//! `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use metrics::{counter, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use telegpu_proto::v1::Device;
use tokio::net::TcpListener;

use crate::rpc::list_devices;
use crate::server::{Front, bind};

const BUCKET_SECONDS: [f64; 10] = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 1.0, 10.0, 60.0];
/// Samples pile up until they are folded into buckets, whether or not anyone scrapes.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub struct Monitor {
    listener: TcpListener,
    recorder: PrometheusHandle,
}

impl Monitor {
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        let recorder = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS)?.install_recorder()?;
        Ok(Self { listener: bind(address, "--http").await?, recorder })
    }

    pub fn serve(self, front: Arc<Front>) -> Result<SocketAddr> {
        let address = self.listener.local_addr()?;
        tokio::spawn(keep_up(self.recorder.clone()));
        let (recorder, scraped) = (self.recorder, front.clone());
        let metrics = move || async move {
            list_devices(&scraped).await.iter().for_each(record);
            recorder.render()
        };
        let readiness = move || async move {
            match front.supervisor.place(None) {
                Ok(_) => (StatusCode::OK, "ready\n".to_owned()),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
            }
        };
        let routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness));
        tokio::spawn(axum::serve(self.listener, routes).into_future());
        Ok(address)
    }
}

async fn keep_up(recorder: PrometheusHandle) {
    loop {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        recorder.run_upkeep();
    }
}

fn record(device: &Device) {
    let labels = [("device", device.label.clone())];
    let (memory, cache, streams) = (
        device.memory.unwrap_or_default(),
        device.cache.unwrap_or_default(),
        device.streams.unwrap_or_default(),
    );
    gauge!("telegpu_device_healthy", &labels).set(u8::from(device.healthy));
    counter!("telegpu_worker_restarts_total", &labels).absolute(device.restarts);
    for (name, value) in [
        ("telegpu_memory_total_bytes", memory.total_bytes),
        ("telegpu_memory_free_bytes", memory.free_bytes),
        ("telegpu_memory_used_bytes", memory.used_bytes),
        ("telegpu_leases", device.leases),
        ("telegpu_queued_requests", device.queued_requests),
        ("telegpu_cached_plans", cache.plans),
        ("telegpu_cached_instances", cache.instances),
        ("telegpu_busy_streams", streams.busy),
    ] {
        // Without a report the value is unknown, which is not zero.
        gauge!(name, &labels).set(if device.memory.is_some() { value as f64 } else { f64::NAN });
    }
}
