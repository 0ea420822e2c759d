//! Admits a served model's requests, and puts the model back on a device when its worker is lost.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use rand::seq::IteratorRandom;
use telegpu_graph::{Error, HostTensor, Quoted, Reason, Result, printable};
use telegpu_proto::TENSOR_ENVELOPE_BYTES;
use telegpu_proto::inference::Inference;
use telegpu_proto::v1::ModelInfo;
use telegpu_runtime::leases::Charge;
use telegpu_runtime::poller;
use telegpu_runtime::scheduler::check_reply_size;
use telegpu_runtime::supervisor::Link;
use telegpu_runtime::users::User;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::model::Model;
use super::queue::{Call, Queue, Reply};
use super::replica::Replica;
use super::requester::Requester;
use super::statistics::Statistics;
use crate::host::Host;

/// How long to wait before checking again whether a device has a new worker.
const WORKER_PAUSE: Duration = Duration::from_millis(20);
/// How long to wait before trying again to load a model that a new worker refused.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);

pub struct Served {
    pub model: Arc<Model>,
    pub statistics: Arc<Statistics>,
    pub(super) queue: Queue,
    pub(super) host: Arc<Host>,
    _restorers: DropGuard,
}

/// What orders one user's calls.
#[derive(Clone, Copy)]
pub(super) struct Urgency {
    pub arrived: Instant,
    pub priority: u64,
}

struct Admitted {
    call: Call,
    reply: oneshot::Receiver<Reply>,
    /// The replica on which the call runs outside the queue, if it would keep an instance from other requests for long.
    apart: Option<Arc<Replica>>,
}

/// Takes a call out of the queue when its caller leaves, which frees its place in the backlog.
struct DequeueOnDrop<'a> {
    reply: oneshot::Receiver<Reply>,
    waits_in: Option<(&'a Queue, &'a User)>,
}

impl Drop for DequeueOnDrop<'_> {
    fn drop(&mut self) {
        if let Some((queue, user)) = self.waits_in {
            self.reply.close();
            queue.sweep(user);
        }
    }
}

impl Served {
    /// Starts to serve a model, and returns once it is warm on all of its devices.
    pub(super) async fn start(
        model: Model,
        statistics: Arc<Statistics>,
        host: &Arc<Host>,
    ) -> Result<Arc<Self>> {
        let model = Arc::new(model);
        let restorers = CancellationToken::new();
        let devices = host.devices_for(&model.config);
        let loads = devices
            .iter()
            .map(async |&device| Replica::load(&model, host.supervisor.place(device)?, host).await);
        let replicas = try_join_all(Vec::from_iter(loads)).await?;
        let links = Vec::from_iter(replicas.iter().map(|replica| replica.scheduler.link.clone()));
        let served = Arc::new(Self {
            statistics,
            queue: Queue::new(replicas, model.config.instances as usize, model.layout.clone()),
            model,
            host: host.clone(),
            _restorers: restorers.clone().drop_guard(),
        });
        for (slot, (device, link)) in devices.into_iter().zip(links).enumerate() {
            tokio::spawn(restorers.clone().run_until_cancelled_owned(restore_after_loss(
                Arc::downgrade(&served),
                slot,
                device,
                link,
            )));
        }
        Ok(served)
    }

    /// Runs checked inputs, and returns the outputs at these positions. The charge keeps the reply in its user's backlog
    /// until it is dropped.
    pub(super) async fn call(
        self: &Arc<Self>,
        requester: &Requester,
        inputs: Vec<HostTensor>,
        outputs: Vec<usize>,
        urgency: Urgency,
    ) -> Result<(Inference, Arc<Charge>)> {
        let user = &requester.user;
        let Admitted { call, reply, apart } = self.admit(requester, inputs, outputs, urgency)?;
        let mut waiting = DequeueOnDrop { reply, waits_in: Some((&self.queue, user)) };
        if let Some(replica) = apart {
            // A separate task runs the call, since this future is not polled while its caller does not
            // read, and must not hold a turn then.
            let served = self.clone();
            tokio::spawn(async move { served.run_or_split(&replica, vec![call], false).await });
        } else if self.queue.push(call) {
            tokio::spawn(self.clone().drive());
        }
        let reply = (&mut waiting.reply).await;
        waiting.waits_in = None;
        poller::stay_awake();
        let (outcome, charge) =
            reply.map_err(|_| Reason::Internal.error("the request was dropped unanswered"))?;
        Ok((outcome?, charge))
    }

    fn admit(
        &self,
        Requester { user, backlog, .. }: &Requester,
        inputs: Vec<HostTensor>,
        outputs: Vec<usize>,
        Urgency { arrived, priority }: Urgency,
    ) -> Result<Admitted> {
        let layout = &self.model.layout;
        let extent = layout.extent_of(&inputs)?;
        let replica = self.queue.replicas().into_iter().choose(&mut rand::rng());
        let replica = replica.ok_or_else(|| self.unavailable())?;
        let padded = self.model.known_inputs(&inputs, layout.round_up(extent))?;
        let alone = replica.shape(padded).map_err(|error| self.model.explain(error, &inputs))?;
        let results = outputs
            .iter()
            .map(|&output| layout.outputs[output].resized(&alone.estimate.outputs[output], extent));
        let results = results.collect::<Result<Vec<_>>>()?;
        let reply_bytes = check_reply_size(
            &results,
            self.host.limits.max_message,
            "send fewer rows, or have the model pooled",
        )?;
        let input_bytes: u64 = inputs.iter().map(|input| input.spec().bytes() + TENSOR_ENVELOPE_BYTES).sum();
        // The number of instances bounds the padded copies of queued batches. A call that runs outside the
        // queue has no such bound, so it is charged for its own.
        let padded_bytes = if alone.is_outsized() && layout.round_up(extent) != extent {
            alone.bytes().min(2 * self.host.limits.max_message)
        } else {
            0
        };
        let charge = backlog.charge(input_bytes + reply_bytes + padded_bytes);
        // The answer may come from a driver on another thread, so this thread keeps polling for it.
        poller::stay_awake();
        poller::watch(&replica.scheduler.link);
        let batch_key = layout.is_batchable(extent).then(|| layout.free_extents(&inputs));
        let (reply, answer) = oneshot::channel();
        let user = user.clone();
        let wasted = Duration::ZERO;
        let call = Call {
            user,
            inputs,
            outputs,
            extent,
            reply_bytes,
            batch_key,
            arrived,
            priority,
            wasted,
            charge,
            reply,
        };
        Ok(Admitted { call, reply: answer, apart: alone.is_outsized().then_some(replica) })
    }

    pub fn check_ready(&self) -> Result<()> {
        if self.queue.replicas().is_empty() { Err(self.unavailable()) } else { Ok(()) }
    }

    pub(super) fn unavailable(&self) -> Error {
        let name = Quoted(&self.model.name);
        Reason::DeviceUnavailable
            .error(format!("the model {name} lost its worker, or that does not respond; try again shortly"))
            .with_retry_after(Duration::from_secs(1))
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub(super) fn describe(&self) -> ModelInfo {
        let devices =
            self.queue.replicas().iter().map(|replica| replica.scheduler.link.label.clone()).collect();
        ModelInfo { devices, ..self.model.describe() }
    }
}

/// Loads the model on a new worker whenever the worker of a replica's slot is lost. A replica that names no
/// device may move to another.
async fn restore_after_loss(served: Weak<Served>, slot: usize, device: Option<u32>, mut link: Arc<Link>) {
    let Some((model, host)) = served.upgrade().map(|served| (served.model.clone(), served.host.clone()))
    else {
        return;
    };
    loop {
        link.lost().await;
        host.readiness_changed.notify_one();
        let replica = loop {
            let Ok(scheduler) = host.supervisor.place(device) else {
                tokio::time::sleep(WORKER_PAUSE).await;
                continue;
            };
            match Replica::load(&model, scheduler, &host).await {
                Ok(replica) => break replica,
                Err(error) => {
                    tracing::error!("cannot restore {}: {}", Quoted(&model.name), printable(error.message()))
                }
            }
            tokio::time::sleep(FAILURE_PAUSE).await;
        };
        link = replica.scheduler.link.clone();
        drop(served.upgrade().map(|served| served.queue.replace(slot, replica)));
        tracing::info!("{} is back on {}", Quoted(&model.name), link.label);
        host.readiness_changed.notify_one();
    }
}
