//! Gives a lease its place on a worker, when it is opened and when it wakes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_proto::v1::OpenLeaseRequest;
use tokio::time::timeout;

use super::dormant::Dormant;
use super::hibernation::{restart_notice, wait_notice};
use super::terms::Terms;
use super::{Backlog, Lease, Leases};
use crate::kernels::Kernels;
use crate::parking::Need;
use crate::scheduler::Scheduler;
use crate::supervisor::{Device, Worker};
use crate::users::{Share, User};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A call waits this long for its lease to wake, and is then told to try again. Clients give a call twice as long.
const WAKING_PATIENCE: Duration = Duration::from_secs(5);

impl Leases {
    pub async fn open(self: &Arc<Self>, user: User, request: OpenLeaseRequest) -> Result<Arc<Lease>> {
        let device = self.supervisor.pick(request.device_index)?;
        let place_on_device = device.leases.count(1);
        Terms::check(&request)?;
        let Some(place) = user.quotas.leases.try_take_strictly(1) else {
            let problem = format!(
                "you may hold {} leases (--max-leases), and do; close some",
                user.quotas.leases.limit()
            );
            return Err(Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER));
        };
        if request.own_kernels {
            user.check_may_run_kernels()?;
        }
        let terms = Terms {
            id: format!("{:032x}", rand::random::<u128>()),
            number: self.last_number.fetch_add(1, SeqCst) + 1,
            device: device.label.clone(),
            request,
            opened: SystemTime::now(),
        };
        let (lease, private) = self.place(user, device, terms, place_on_device).await?;
        *lease.life.place.lock() = Some(place);
        self.register(&lease, private);
        tracing::debug!(
            user = lease.user.name,
            lease = lease.terms.number,
            device = device.label,
            "a lease was opened"
        );
        Ok(lease)
    }

    /// Makes an unregistered lease, for a call that names none.
    pub fn for_one_call(&self, user: User, scheduler: Arc<Scheduler>) -> Arc<Lease> {
        let backlog = self.backlog_without_lease(&user);
        let background = self.background(&user);
        let lease = Lease::new(
            Terms::for_one_call(),
            user,
            scheduler,
            &self.parking,
            self.limits,
            backlog,
            background,
        );
        Arc::new(lease)
    }

    async fn place(
        &self,
        user: User,
        device: &Device,
        terms: Terms,
        place_on_device: Share,
    ) -> Result<(Arc<Lease>, Option<Worker>)> {
        let own_kernels = terms.request.own_kernels;
        let private = if own_kernels { Some(self.private_worker(&user, device).await?) } else { None };
        let (private, private_place) = private.unzip();
        let scheduler =
            private.as_ref().map_or_else(|| device.scheduler(), |worker| Ok(worker.scheduler.clone()))?;
        let backlog = Backlog::new(&self.limits, &user);
        let background = self.background(&user);
        let mut lease = Lease::new(terms, user, scheduler, &self.parking, self.limits, backlog, background);
        lease.kernels = own_kernels.then(|| Kernels::new(self.compiler.clone()));
        lease.life.worker_places.lock().extend(private_place.into_iter().chain([place_on_device]));
        Ok((Arc::new(lease), private))
    }

    async fn private_worker(&self, user: &User, device: &Device) -> Result<(Worker, Share)> {
        let Some(place) = user.quotas.private_workers.try_take_strictly(1) else {
            let limit = user.quotas.private_workers.limit();
            let problem = format!(
                "you may hold {limit} leases with their own kernels (--max-private-workers); close one"
            );
            return Err(Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER));
        };
        if !user.book.has_free_row()
            && let Some(lease) = user.book.lapsed.oldest(|entry| entry.has_private_worker)
            && lease.give_way("the limit on workers")
        {
            lease.released().await;
        }
        if let Ok(scheduler) = device.scheduler() {
            let context = Need::of_tensors(device.info.context_bytes);
            drop(self.parking.room(&scheduler).make_for(&scheduler, user, context).await);
        }
        Ok((device.private_worker(user, self.limits.max_operation_time).await?, place))
    }

    /// Returns once the lease is awake. After any error that does not end it, it is still whole.
    pub(super) async fn wake(self: &Arc<Self>, dormant: Arc<Dormant>, caller: &User) -> Result<()> {
        let leases = self.clone();
        let caller = caller.clone();
        // Waking goes on without its caller, so that the next try finds it done.
        let waking = tokio::spawn(async move {
            let _busy = dormant.busy.lock().await;
            dormant.ending().map_or(Ok(()), Err)?;
            if dormant.is_awake() {
                return Ok(());
            }
            if leases.is_stopping.load(SeqCst) {
                return Err(restart_notice());
            }
            dormant.release_shares();
            let woken = leases.put_back(&dormant, caller).await;
            woken.map_err(|cause| {
                dormant.ending().unwrap_or_else(|| {
                    dormant.take_shares();
                    cannot_wake(cause)
                })
            })
        });
        match timeout(WAKING_PATIENCE, waking).await {
            Ok(outcome) => outcome.map_err(Error::internal)?,
            Err(_) => Err(wait_notice("the lease is being brought back")),
        }
    }

    async fn put_back(self: &Arc<Self>, dormant: &Dormant, caller: User) -> Result<()> {
        let terms = dormant.terms.clone();
        let Some(device) = self.supervisor.devices().iter().find(|device| device.label == terms.device)
        else {
            refuse!(DeviceNotFound, "it was on {}, which the server does not serve now", terms.device);
        };
        // The caller may be a guest by now, since the owner's token changes at each start.
        if terms.request.own_kernels {
            dormant.user.check_may_run_kernels()?;
        }
        let mut workers = device.changes();
        drop(
            timeout(
                WAKING_PATIENCE,
                workers.wait_for(|worker| {
                    worker.as_ref().is_ok_and(|scheduler| scheduler.link.trouble().is_none())
                }),
            )
            .await,
        );
        let (lease, private) = self.place(caller, device, terms, device.leases.count(1)).await?;
        let snapshot = dormant.snapshot();
        // A write to a tensor that cannot return would wait for a larger device, and the restart for that would cancel it.
        let largest = snapshot.contents.tensors.iter().map(|tensor| tensor.spec.bytes()).max().unwrap_or(0);
        if largest > lease.scheduler.total_bytes() {
            let device_size = Size(lease.scheduler.total_bytes());
            refuse!(
                OutOfMemory,
                "it has a tensor of {}, and the device now has {device_size}",
                Size(largest)
            );
        }
        lease.fill_from(snapshot).await?;
        dormant.remove_record().await?;
        *lease.life.place.lock() = dormant.note_awake()?;
        self.register(&lease, private);
        tracing::debug!(user = lease.user.name, lease = lease.terms.number, "a dormant lease is back");
        Ok(())
    }
}

/// Makes an error after which a client keeps its lease, and tries again.
fn cannot_wake(cause: Error) -> Error {
    let why = format!("the lease cannot come back yet ({})", cause.message());
    match cause.reason() {
        Reason::WorkerLost => wait_notice(why),
        Reason::DeviceUnavailable if cause.retry_after().is_some() => wait_notice(why),
        _ => Reason::Unreachable.error(format!("{why}. The lease is kept; tell the server's admin")),
    }
}
