//! Runs an admitted command: it waits for earlier commands, goes to the worker, and gets its reply.

use std::slice::from_ref;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use telegpu_graph::inspection::{Inspection, written_nodes};
use telegpu_graph::{Error, GraphDef, HostTensor, Result, refuse};
use telegpu_ipc::messages::Detail;
use telegpu_proto::command::{Handle, Part, Reply};
use tokio_util::sync::CancellationToken;

use crate::leases::Lease;
use crate::leases::hazards::Place;
use crate::leases::transfer::OpenTransfer;
use crate::parking::{Need, Visit};
use crate::scheduler::{Caller, Copies, DeviceGraph, DeviceTensor, Launch, Program, wrong_answer};
use crate::supervisor::wait_for_all;

/// The kernels' source may take one part in this many of a message.
const SOURCE_SHARE: u64 = 16;
const IN_STAGES: &str = "Some shapes depend on data, so a launch runs in stages. This shows one plan, in which each such count is 1.";

pub struct Job {
    pub place: Place,
    /// The tensors that hold the error if the job fails.
    pub written: Vec<(Handle, Arc<DeviceTensor>)>,
    /// The host memory that the job takes, including its message and its reply.
    pub host_bytes: u64,
    /// The device memory of the tensors that the job makes.
    pub tensor_bytes: u64,
    pub work: Work,
}

pub enum Work {
    Fill(Arc<DeviceTensor>, HostTensor),
    Read(Arc<DeviceTensor>, Part),
    Transfer(OpenTransfer),
    Launch(Launch, Copies),
    Edit { old: Arc<DeviceGraph>, new: Arc<DeviceGraph>, bound: Vec<Option<Arc<DeviceTensor>>> },
    Inspect(Box<Inspect>),
}

pub struct Inspect {
    pub launch: Launch,
    /// The temporary input tensors of this inspection, each with its values. `None` stands for zeros.
    pub fillings: Vec<(Arc<DeviceTensor>, Option<HostTensor>)>,
    pub profiles: bool,
    pub definition: Arc<GraphDef>,
    pub is_large: bool,
}

/// Waits for the worker to finish what it was sent. It holds no tensor, so frees need not wait for it.
type PendingReply = BoxFuture<'static, Result<Reply>>;

impl Job {
    pub async fn run(
        self,
        lease: &Lease,
        caller: Caller,
        cancel: CancellationToken,
        respond: impl FnOnce(Result<Reply>),
    ) {
        let Self { place, written, work, tensor_bytes, .. } = self;
        let (handles, tensors): (Vec<_>, Vec<_>) = written.into_iter().unzip();
        // An edit has already taken effect, and must not be reported as withdrawn.
        let is_edit = matches!(work, Work::Edit { .. });
        let cancel = if is_edit { CancellationToken::new() } else { cancel };
        let caller = if is_edit { caller.without_deadline() } else { caller };
        let spares_state = work.launch().is_some_and(|launch| launch.program.flag().is_some());
        let overwrites = !spares_state && tensors.iter().any(|tensor| tensor.is_written());
        let is_launch = work.launch().is_some();
        if overwrites || work.launch().is_some_and(|launch| launch.program.has_spared_state()) {
            lease.residence.note_work();
        }
        let caller = caller.visiting(Visit::new(lease.residence.clone(), lease.room.clone(), overwrites));
        let sending = caller.until_cancelled(&cancel, async {
            place.reached().await;
            // An edit runs nothing, so it can do without the tensors that it binds.
            if !is_edit {
                work.enter(lease, &caller, tensor_bytes).await?;
            }
            // An async function's future is as large as its largest branch, so all work but a launch is boxed.
            match work {
                Work::Launch(launch, copies) => send_launch(lease, &caller, launch, copies).await,
                other => Box::pin(other.send(lease, &caller)).await,
            }
        });
        let sent = sending.await;
        let fail = |cause: Error| {
            lease.scheduler.doubt_memory_after(&cause);
            lease.fail(&place, &handles, cause)
        };
        match sent {
            Ok(pending_reply) => {
                tensors.iter().for_each(|tensor| tensor.note_written());
                drop(tensors);
                caller.note_sent();
                place.pass();
                let reply = pending_reply.await.map_err(|cause| fail(caller.explain(cause)));
                if is_launch && reply.is_ok() {
                    lease.residence.note_work();
                }
                lease.residence.note_use();
                caller.leave();
                respond(reply);
            }
            Err(cause) => {
                let cause = fail(cause);
                caller.leave();
                respond(Err(cause.clone()));
                // Earlier commands must still read the old values, so the tensors are poisoned only after
                // those are sent.
                place.reached().await;
                for tensor in tensors {
                    tensor.poison(cause.clone());
                }
                place.pass();
            }
        }
    }
}

impl Work {
    fn launch(&self) -> Option<&Launch> {
        match self {
            Work::Launch(launch, _) => Some(launch),
            Work::Inspect(inspect) => Some(&inspect.launch),
            _ => None,
        }
    }

    /// Waits until the tensors that the work uses are on the device, and there is room for what it makes.
    async fn enter(&self, lease: &Lease, caller: &Caller, tensor_bytes: u64) -> Result<()> {
        // Only the plan says how much scratch is needed, and no lease may be parked for a guess.
        let scratch = match self.launch() {
            Some(launch) => lease.scheduler.scratch_of(launch, &caller.user, &mut None).await?,
            None => Need::default(),
        };
        let need = Need { tensors: tensor_bytes, ..scratch };
        let used = match self {
            Work::Launch(launch, _) => launch.tensors(),
            Work::Inspect(inspect) => inspect.launch.tensors(),
            Work::Read(tensor, _) => [from_ref(tensor), &[]],
            Work::Transfer(transfer) => [from_ref(transfer.tensor()), &[]],
            Work::Fill(..) | Work::Edit { .. } => [&[][..]; 2],
        };
        caller.enter(&lease.scheduler, &used, need).await.map_err(|cause| match self {
            Work::Transfer(transfer) => transfer.fail(lease.end_if_damaged(caller.explain(cause))),
            _ => caller.explain(cause),
        })
    }

    async fn send(self, lease: &Lease, caller: &Caller) -> Result<PendingReply> {
        Ok(match self {
            Work::Fill(tensor, values) => {
                let completions = tensor.fill(&caller.user, from_ref(values.bytes())).await?;
                Box::pin(async { wait_for_all(completions).await.map(|()| Reply::Done) })
            }
            Work::Read(tensor, part) => {
                tensor.read(&caller.user, part).await.map(|values| values.map(Reply::Tensor)).boxed()
            }
            Work::Transfer(transfer) => {
                transfer.prepare().await.map_err(|cause| transfer.fail(caller.explain(cause)))?;
                transfer.tensor().note_written();
                caller.note_sent();
                transfer.serve(lease.transfer_calls.subscribe(), lease.limits.transfer_timeout).await?;
                Box::pin(async { Ok(Reply::Done) })
            }
            Work::Launch(launch, copies) => send_launch(lease, caller, launch, copies).await?,
            Work::Inspect(inspect) => inspect.send(lease, caller).await?,
            Work::Edit { old, new, bound } => {
                let completion = lease.scheduler.update_graph(&caller.user, &old, &new, &bound).await;
                Box::pin(async {
                    let Detail::Edited(edited) = completion.wait().await?.detail else {
                        return Err(wrong_answer());
                    };
                    Ok(Reply::Edited(edited))
                })
            }
        })
    }
}

async fn send_launch(lease: &Lease, caller: &Caller, launch: Launch, copies: Copies) -> Result<PendingReply> {
    let output_names = match &launch.program {
        Program::Gemm(_) => None,
        Program::Graph(device, _) => {
            let name = |&output: &usize| device.graph.name(device.graph.outputs()[output]).to_owned();
            Some(Vec::from_iter(copies.outputs.iter().map(name)))
        }
    };
    let sent = lease.scheduler.send(&launch, copies, caller, None).await?;
    let scheduler = lease.scheduler.clone();
    Ok(Box::pin(async move {
        let mut finished = sent.finish().await?;
        let run = scheduler.report_run(finished.device_time);
        Ok(match output_names {
            Some(names) => Reply::Launch { outputs: names.into_iter().zip(finished.outputs).collect(), run },
            None => Reply::Gemm { result: finished.outputs.pop(), run },
        })
    }))
}

impl Inspect {
    async fn send(self, lease: &Lease, caller: &Caller) -> Result<PendingReply> {
        let Self { launch, fillings, profiles, definition, is_large } = self;
        let mut copies = Vec::new();
        for (tensor, values) in fillings {
            match values {
                _ if !profiles => copies.push(tensor.allocate().await),
                Some(values) => copies.extend(tensor.fill(&caller.user, from_ref(values.bytes())).await?),
                None => copies.extend(tensor.fill_with_zeros().await?),
            }
        }
        let sent = lease.scheduler.inspect(&launch, caller, profiles).await?;
        let Program::Graph(graph, known) = launch.program else {
            refuse!(Internal, "only a graph can be inspected")
        };
        let graph = graph.graph.clone();
        let device = lease.scheduler.link.label.clone();
        let mut source_room = lease.max_reply_bytes / SOURCE_SHARE;
        let describe = async move {
            wait_for_all(copies).await?;
            let mut running = sent.finish().await?;
            running.sources.retain(|source| {
                source_room = source_room.saturating_sub(source.text.len() as u64);
                source_room > 0
            });
            running.notes.extend(graph.has_stages().then(|| IN_STAGES.to_owned()));
            let written = written_nodes(&definition, &graph, &graph.concretize(&known)?);
            let outputs = graph.output_names().map(str::to_owned).collect();
            Ok(Reply::Inspection(Box::new(Inspection { device, written, outputs, running })))
        };
        Ok(if is_large { lease.in_background(describe) } else { Box::pin(describe) })
    }
}
