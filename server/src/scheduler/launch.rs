//! Running a GEMM or a graph, with its repeats cut into slices.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use telegpu_graph::ops::Gemm;
use telegpu_graph::{Known, Result};
use telegpu_worker::messages::{LONG_RUN, Request, Run, Source};
use tokio::sync::watch;

use super::fair_queue::Turn;
use super::{DeviceGraph, DeviceTensor, Scheduler};
use crate::supervisor::Completion;
use crate::users::User;

/// Turns and cancellation act between slices.
const SLICE: Duration = Duration::from_millis(10);
/// Slices sized by an estimate are shorter, since a small operation can take several times that.
const UNMEASURED_SLICE: Duration = Duration::from_millis(2);
/// While other users are waiting.
const SHARED_SLICE: Duration = Duration::from_millis(1);
const SLICES_IN_FLIGHT: usize = 2;
/// No launch is cheaper than this for the worker, even one of an empty graph.
const SHORTEST_RUN: Duration = Duration::from_micros(2);

pub struct Caller {
    pub user: User,
    /// For a command stream: whether anyone is there to hear the reply.
    pub presence: Option<watch::Receiver<bool>>,
}

pub enum Program {
    Gemm(Gemm),
    /// With what is known of each input.
    Graph(Arc<DeviceGraph>, Vec<Known>),
}

pub struct Launch {
    pub program: Program,
    pub inputs: Vec<Arc<DeviceTensor>>,
    pub outputs: Vec<Arc<DeviceTensor>>,
    pub times: u32,
    /// Of one run.
    pub estimate: Duration,
}

/// A launch whose last slice has gone to the worker.
pub struct Launched {
    pub device_time_so_far: Duration,
    pub last_slices: Vec<Completion>,
}

impl Scheduler {
    pub async fn launch(&self, caller: &Caller, launch: &Launch) -> Result<Launched> {
        let (mut slice, mut run_time) = (UNMEASURED_SLICE, launch.estimate.max(SHORTEST_RUN));
        let (mut left, mut device_time_so_far) = (launch.times, Duration::ZERO);
        let mut in_flight = VecDeque::<(u32, Completion)>::new();
        while left > 0 {
            if in_flight.len() == SLICES_IN_FLIGHT
                && let Some((times, oldest)) = in_flight.pop_front()
            {
                let measured = oldest.wait().await?.device_time;
                device_time_so_far += measured;
                (slice, run_time) = (SLICE, (measured / times).max(SHORTEST_RUN));
            }
            let slice = if left > 1 && self.launches.is_shared() { SHARED_SLICE } else { slice };
            let times = (slice.div_duration_f64(run_time) as u32).clamp(1, left);
            let turn = self.turn(caller, run_time * times).await;
            in_flight.push_back((
                times,
                self.link.request(
                    caller.user.payer(),
                    Request::Run(launch.run(times, run_time * times)),
                    turn,
                ),
            ));
            left -= times;
        }
        // What depends on the outputs must not be sent until they are known to be good. Nor may it wait
        // for a long run inside the worker, where it would hold streams and arena slots that others need.
        if run_time > LONG_RUN || matches!(&launch.program, Program::Graph(graph, _) if graph.has_checks) {
            for (_, slice) in in_flight.drain(..) {
                device_time_so_far += slice.wait().await?.device_time;
            }
        }
        Ok(Launched {
            device_time_so_far,
            last_slices: in_flight.into_iter().map(|(_, slice)| slice).collect(),
        })
    }

    pub async fn inspect(&self, caller: &Caller, launch: &Launch, profiles: bool) -> Completion {
        let planning = if let Program::Graph(graph, _) = &launch.program {
            graph.planning_time()
        } else {
            Duration::ZERO
        };
        let turn = self.turn(caller, launch.estimate + planning).await;
        self.link.request(
            caller.user.payer(),
            Request::Inspect { run: launch.run(1, launch.estimate), profiles },
            turn,
        )
    }

    /// A caller who has vanished gets no turn until it is back.
    pub(super) async fn turn(&self, caller: &Caller, cost: Duration) -> Turn {
        let start = Instant::now();
        loop {
            if let Some(presence) = caller.presence.as_ref().filter(|presence| !*presence.borrow()) {
                drop(Box::pin(presence.clone().wait_for(|&is_present| is_present)).await);
            }
            let mut turn = self.launches.turn(&caller.user, cost).await;
            if caller.presence.as_ref().is_none_or(|presence| *presence.borrow()) {
                metrics::histogram!("telegpu_queue_seconds").record(start.elapsed());
                return turn;
            }
            turn.bill = Duration::ZERO;
        }
    }
}

impl Program {
    /// The inputs that it overwrites.
    pub fn states(&self) -> &[usize] {
        if let Program::Graph(graph, _) = self { graph.graph.states() } else { &[] }
    }
}

impl Launch {
    pub(super) fn run(&self, times: u32, estimate: Duration) -> Run {
        let (source, known) = match &self.program {
            Program::Gemm(gemm) => (Source::Gemm(*gemm), &[][..]),
            Program::Graph(graph, known) => (Source::Graph(graph.id), &known[..]),
        };
        let ids = |tensors: &[Arc<DeviceTensor>]| tensors.iter().map(|tensor| tensor.id).collect();
        Run {
            source,
            inputs: ids(&self.inputs),
            shape_values: known
                .iter()
                .enumerate()
                .filter_map(|(input, known)| Some((input, known.value.clone()?)))
                .collect(),
            states: self.program.states().iter().map(|&input| self.inputs[input].id).collect(),
            outputs: ids(&self.outputs),
            times,
            estimate,
            plan_owner: None,
        }
    }
}
