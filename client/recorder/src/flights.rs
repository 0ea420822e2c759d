//! Keeps each launch until it is known to have succeeded, and runs it again if it has not.
//!
//! A fused launch fails as a whole, although most of its operations may have nothing to do with the cause. So it is guarded: if
//! it fails, neither it nor any guarded launch behind it writes state, and all of them can run again from the same values.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::FutureExt;
use telegpu_client::{Client, Graph, Tensor};
use telegpu_graph::{Error, Reason, Result};

use crate::array::Memory;
use crate::graphs::{Graphs, Guard};
use crate::in_place;
use crate::manner::Manner;
use crate::program::{Call, Source};
use crate::replay::{self, Failures};

/// A caller that is this far ahead of the device waits. Two launches are always allowed, so that the device stays busy.
const MOST_VALUES: usize = 16_384;
/// Training is held back by its steps instead, of which this many hide a slow link.
const MOST_STEPS: usize = 16;
/// Launches in flight keep the tensors that the program has dropped.
const MOST_BYTES: u64 = 1 << 30;
/// Their uploads take memory from the start, where their outputs take it only once they run.
const MOST_UPLOADED_BYTES: u64 = 64 << 20;

pub(crate) struct Flights {
    pub graphs: Graphs,
    pub manner: Manner,
    pub failures: Failures,
    queue: VecDeque<Flight>,
    guard: Option<Guard>,
    /// Whether a guarded launch was sent since the program last waited. Unlike the queue's length, no timing decides that.
    pub is_guarding: bool,
    /// The number of the next flight.
    pub sent: u64,
    pub replays: u64,
    values: usize,
    bytes: u64,
}

struct Flight {
    work: Work,
    proof: Proof,
    values: usize,
    bytes: u64,
    uploaded_bytes: u64,
}

enum Work {
    /// Operations that were written one by one, each of which fails by itself.
    Plain(Call),
    /// A function, which fails as a whole.
    Function(Call),
    Graph(GraphLaunch),
}

enum Proof {
    /// The launch changes no state, and runs again only if one before it has failed.
    Needless,
    Guarded(Tensor),
    /// The tensor is an output. Nothing may be sent behind such a launch, since that could overwrite its inputs.
    Unguarded(Tensor),
    Refused,
}

/// A launch of a graph that the recorder has not written, and that has no state.
pub(crate) struct GraphLaunch {
    pub graph: Graph,
    pub inputs: Vec<(String, Source)>,
    pub outputs: Vec<(String, Arc<Memory>)>,
    pub times: u32,
}

impl Flights {
    pub fn new(client: Client, manner: Manner) -> Self {
        let graphs = Graphs::new(client);
        Self {
            graphs,
            manner,
            failures: Failures::default(),
            queue: VecDeque::new(),
            guard: None,
            is_guarding: false,
            sent: 0,
            replays: 0,
            values: 0,
            bytes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a further launch may be sent without a wait.
    pub fn has_room(&mut self) -> bool {
        while let Some(flight) = self.queue.front()
            && flight.proof.is_shown()
        {
            self.land();
        }
        let is_barred =
            self.queue.back().is_some_and(|last| matches!(last.proof, Proof::Unguarded(_) | Proof::Refused));
        let is_short = match self.manner {
            Manner::Arrays => self.values < MOST_VALUES,
            Manner::Training => {
                let uploaded_bytes: u64 = self.queue.iter().map(|flight| flight.uploaded_bytes).sum();
                self.queue.len() < MOST_STEPS && uploaded_bytes < MOST_UPLOADED_BYTES
            }
        };
        !is_barred && (self.queue.len() < 2 || (is_short && self.bytes < MOST_BYTES))
    }

    /// `is_awaited` says that the caller waits for the launch next. It then needs no guard unless it has state.
    pub fn send_plain(&mut self, call: Call, is_awaited: bool) {
        if call.update.is_some() && !self.failures.witnesses.is_empty() {
            // Only in pieces does an update wait to hear whether those before it have failed.
            return self.push(Work::Plain(call), Proof::Refused);
        }
        let proof = if is_awaited && !self.is_guarding && call.program.written.is_empty() {
            self.graphs.launch(&call, None).and_then(|()| call.outputs[0].tensor()).map(Proof::Unguarded)
        } else {
            self.launch_guarded(&call)
        };
        // The pieces will show which operation it is that cannot be sent.
        self.push(Work::Plain(call), proof.unwrap_or(Proof::Refused));
    }

    /// Notes how much was uploaded for the latest flight.
    pub fn note_uploads(&mut self, bytes: u64) {
        self.queue.back_mut().into_iter().for_each(|flight| flight.uploaded_bytes = bytes);
    }

    /// A call with effects of its own must wait until no launch is in flight.
    pub fn send_function(&mut self, mut call: Call) -> Result<()> {
        call.kept.clear();
        let has_state = !call.program.written.is_empty();
        if self.is_guarding && has_state && !call.program.has_own_effects {
            let proof = self.launch_guarded(&call)?;
            self.push(Work::Function(call), proof);
            return Ok(());
        }
        self.graphs.launch(&call, None)?;
        if !self.is_empty() {
            self.push(Work::Function(call), Proof::Needless);
        }
        Ok(())
    }

    pub fn keep(&mut self, launch: GraphLaunch) {
        if !self.is_empty() {
            self.push(Work::Graph(launch), Proof::Needless);
        }
    }

    /// Returns the number of the oldest flight, and a future that says whether it has succeeded.
    pub fn oldest(&self) -> Option<(u64, impl Future<Output = Result<bool>> + use<>)> {
        let proof = match &self.queue.front()?.proof {
            Proof::Needless => Err(true),
            Proof::Refused => Err(false),
            Proof::Guarded(tensor) | Proof::Unguarded(tensor) => Ok(tensor.clone()),
        };
        let outcome = async move {
            match proof {
                Ok(tensor) => has_succeeded(&tensor).await,
                Err(is_good) => Ok(is_good),
            }
        };
        Some((self.landed(), outcome))
    }

    /// Takes the outcome of a flight, unless another thread has done so.
    pub fn conclude(&mut self, number: u64, has_succeeded: bool) {
        if number != self.landed() {
            return;
        }
        if has_succeeded {
            self.land();
            return;
        }
        self.guard = None;
        self.replays += 1;
        while let Some(work) = self.land() {
            self.replay(work);
        }
    }

    /// Notes that the program has waited for its launches.
    pub fn note_wait(&mut self) {
        self.is_guarding &= !self.is_empty();
    }

    fn landed(&self) -> u64 {
        self.sent - self.queue.len() as u64
    }

    fn launch_guarded(&mut self, call: &Call) -> Result<Proof> {
        let mut guard = self.guard.clone().map_or_else(|| Guard::new(&self.graphs.client), Ok)?;
        self.graphs.launch(call, Some(&mut guard))?;
        self.is_guarding = true;
        Ok(Proof::Guarded(self.guard.insert(guard).proof.clone()))
    }

    fn push(&mut self, work: Work, proof: Proof) {
        let (values, bytes) = match &work {
            Work::Plain(Call { program, .. }) | Work::Function(Call { program, .. }) => {
                let sizes = program.outputs.iter().map(|&output| program.values[output].spec.bytes());
                (program.values.len(), sizes.fold(0, u64::saturating_add))
            }
            Work::Graph(launch) => {
                let tensors = launch.outputs.iter().filter_map(|(_, memory)| memory.tensor().ok());
                (
                    launch.inputs.len() + 1,
                    tensors.map(|tensor| tensor.spec().bytes()).fold(0, u64::saturating_add),
                )
            }
        };
        let bytes = bytes.min(MOST_BYTES);
        self.values += values;
        self.bytes += bytes;
        self.sent += 1;
        self.queue.push_back(Flight { work, proof, values, bytes, uploaded_bytes: 0 });
    }

    fn land(&mut self) -> Option<Work> {
        let flight = self.queue.pop_front()?;
        self.values -= flight.values;
        self.bytes -= flight.bytes;
        Some(flight.work)
    }

    fn replay(&mut self, work: Work) {
        match work {
            Work::Plain(call) => match self.manner {
                Manner::Arrays => replay::in_pieces(in_place::rewrite(call), &mut self.graphs, None),
                Manner::Training => replay::in_pieces(call, &mut self.graphs, Some(&mut self.failures)),
            },
            Work::Function(call) => {
                if let Err(error) = self.graphs.launch(&call, None) {
                    replay::fail(&call, &error);
                }
            }
            Work::Graph(launch) => {
                let mut made = launch.queue();
                for (name, memory) in &launch.outputs {
                    let made = made.as_mut().map_err(|error| error.clone());
                    memory.set(made.and_then(|made| {
                        made.remove(name).ok_or_else(|| Error::internal("an output is gone"))
                    }));
                }
            }
        }
    }
}

impl Proof {
    fn is_shown(&self) -> bool {
        match self {
            Proof::Needless => true,
            Proof::Guarded(tensor) | Proof::Unguarded(tensor) => {
                matches!(tensor.ready().now_or_never(), Some(Ok(())))
            }
            Proof::Refused => false,
        }
    }
}

impl GraphLaunch {
    pub fn queue(&self) -> Result<std::collections::HashMap<String, Tensor>> {
        let mut launch = self.graph.launch().repeat(self.times);
        for (name, source) in &self.inputs {
            launch = launch.input(name, source.operand()?);
        }
        launch.resident()
    }
}

/// Fails if the outcome cannot be known, since a launch that did succeed must never run again.
async fn has_succeeded(proof: &Tensor) -> Result<bool> {
    let is_unknown = |error: &Error| {
        error.is_lease_lost() || matches!(error.reason(), Reason::Unreachable | Reason::ReplyLost)
    };
    let outcome = proof.ready().await;
    if !outcome.as_ref().is_err_and(is_unknown) {
        return Ok(outcome.is_ok());
    }
    // The command keeps its place through an outage, and may have lost only its reply, so the tensor has to tell.
    let is_of_the_launch = |error: &Error| error.is_inherited() || error.reason() == Reason::HandleNotFound;
    match proof.download_range(0..0).await {
        Ok(_) => Ok(true),
        Err(error) if is_of_the_launch(&error) && !is_unknown(&error) => Ok(false),
        Err(error) => Err(error),
    }
}
