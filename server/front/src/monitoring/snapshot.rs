//! Renders the metrics that are read from the server's state at each scrape, so that a removed user's series disappear.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use metrics::{counter, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;
use telegpu_proto::v1::{Device, ModelInfo, ModelState, UserUsage};
use telegpu_runtime::logging::label_value;
use telegpu_serving::Served;

use crate::Front;
use crate::rpc::{list_devices, user_usage};

pub async fn render(front: &Front, shows_users: bool) -> String {
    let users = if shows_users { front.users.all() } else { Vec::new() };
    let (devices, readings) = tokio::join!(list_devices(front), front.doctor.telemetry());
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        for device in &devices {
            record_device(device);
            for reading in readings.iter().filter(|reading| reading.uuid == device.uuid) {
                gauge!(reading.metric, "device" => device.label.clone()).set(reading.value);
            }
        }
        for index in front.supervisor.left_out.keys() {
            gauge!("telegpu_device_healthy", "device" => format!("{}:{index}", front.doctor.backend()))
                .set(0);
        }
        users.iter().map(user_usage).for_each(record_user);
        front.models.known().into_iter().for_each(record_model);
        gauge!("telegpu_reload_failing").set(u8::from(front.reload_problems().next().is_some()));
        if let Some(tls) = &front.tls {
            let expiry = tls.expiry().duration_since(UNIX_EPOCH).unwrap_or_default();
            gauge!("telegpu_certificate_expiry_time_seconds").set(expiry);
        }
        gauge!("telegpu_parked_host_bytes").set(front.leases.parking.host_bytes() as f64);
        let on_disk: u64 = front.users.all().iter().map(|user| user.quotas.disk_bytes.used()).sum();
        gauge!("telegpu_parked_disk_bytes").set(on_disk as f64);
        gauge!("telegpu_draining").set(u8::from(front.supervisor.draining.is_cancelled()));
    });
    let mut page = recorder.handle().render();
    // The library's counters hold only whole numbers, so this one is written out here. A user's name needs no escaping.
    if !users.is_empty() {
        page += "# TYPE telegpu_user_device_seconds_total counter\n";
    }
    for user in &users {
        let seconds = user.device_time().as_secs_f64();
        page += &format!("telegpu_user_device_seconds_total{{user=\"{}\"}} {seconds}\n", user.name);
    }
    page
}

fn record_device(device: &Device) {
    let labels = [("device", device.label.clone())];
    gauge!("telegpu_device_healthy", &labels).set(u8::from(device.healthy));
    counter!("telegpu_worker_restarts_total", &labels).absolute(device.restarts);
    // Without a report from the worker the other values are unknown, so they are left out and not shown as zero.
    let (Some(memory), Some(cache), Some(streams)) = (device.memory, device.cache, device.streams) else {
        return;
    };
    for (name, value) in [
        ("telegpu_memory_total_bytes", memory.total_bytes),
        ("telegpu_memory_free_bytes", memory.free_bytes),
        ("telegpu_memory_used_bytes", memory.used_bytes),
        ("telegpu_memory_pooled_bytes", memory.pooled_bytes),
        ("telegpu_leases", device.leases),
        ("telegpu_queued_requests", device.queued_requests),
        ("telegpu_cached_plans", cache.plans),
        ("telegpu_cached_instances", cache.instances),
        ("telegpu_cache_bytes", cache.size_bytes),
        ("telegpu_busy_streams", streams.busy),
        ("telegpu_stream_limit", streams.limit),
    ] {
        gauge!(name, &labels).set(value as f64);
    }
    for (name, value) in [
        ("telegpu_cache_hits_total", cache.hits),
        ("telegpu_cache_misses_total", cache.misses),
        ("telegpu_cache_evictions_total", cache.evictions),
        ("telegpu_instantiations_total", cache.instantiations),
        ("telegpu_stream_loans_total", streams.loans),
        ("telegpu_stream_waits_total", streams.waits),
    ] {
        counter!(name, &labels).absolute(value);
    }
}

fn record_model((info, versions): (ModelInfo, Vec<Arc<Served>>)) {
    let labels = [("model", label_value(&info.name))];
    gauge!("telegpu_model_ready", &labels).set(u8::from(info.state() == ModelState::Ready));
    gauge!("telegpu_model_load_failing", &labels).set(u8::from(!info.problem.is_empty()));
    if let Some(version) = info.version {
        gauge!("telegpu_model_version", &labels).set(version as f64);
    }
    versions.iter().for_each(|served| record_version(served));
}

fn record_version(served: &Served) {
    let labels = [("model", label_value(&served.model.name)), ("version", served.model.version.to_string())];
    gauge!("telegpu_model_queued_requests", &labels).set(served.queued() as f64);
    let totals = served.statistics.totals();
    for (name, value) in [
        ("telegpu_model_requests_total", totals.requests),
        ("telegpu_model_failures_total", totals.failures),
        ("telegpu_model_runs_total", totals.runs),
        ("telegpu_model_rows_total", totals.rows),
        ("telegpu_model_tokens_total", totals.tokens),
        ("telegpu_model_cache_misses_total", totals.cache_misses),
    ] {
        counter!(name, &labels).absolute(value);
    }
}

fn record_user(user: UserUsage) {
    for (name, value) in [
        ("telegpu_user_memory_bytes", Some(user.memory_bytes)),
        ("telegpu_user_memory_quota_bytes", user.memory_quota_bytes),
        ("telegpu_user_parked_bytes", Some(user.parked_bytes)),
        ("telegpu_user_leases", Some(user.leases)),
        ("telegpu_user_queued_commands", Some(user.queued_commands)),
    ] {
        if let Some(value) = value {
            gauge!(name, "user" => user.name.clone()).set(value as f64);
        }
    }
}
