//! The recorder of one lease, which decides when its tape is sent.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use telegpu_client::{Client, Graph, Tensor};
use telegpu_graph::inspection::Inspection;
use telegpu_graph::{HostTensor, Reason, Result};
use tokio::sync::Notify;

use crate::array::{Array, Operand};
use crate::aside::Aside;
use crate::flights::GraphLaunch;
use crate::frozen::Frozen;
use crate::manner::Manner;
use crate::program::{Call, Source, does_nothing};
use crate::state::{Next, State};
use crate::tape::{Purpose, Tape};

/// A caller that records nothing for this long has gone idle. A pause within a loop's turn must seldom count, since a cut
/// there makes a graph that is never used again.
const IDLE: Duration = Duration::from_millis(50);

static RECORDERS: AtomicU64 = AtomicU64::new(0);

/// Threads may share it. Its futures may be dropped at any point.
pub struct Recorder {
    client: Client,
    number: u64,
    state: Mutex<State>,
    became_busy: Arc<Notify>,
}

impl Recorder {
    /// Spawn [`flush_when_idle`](Self::flush_when_idle) with it.
    pub fn new(client: Client, manner: Manner) -> Arc<Self> {
        let number = RECORDERS.fetch_add(1, Relaxed);
        let state = State::new(client.clone(), manner, number);
        Arc::new(Self { client, number, state: Mutex::new(state), became_busy: Arc::default() })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Sends what an idle caller has left on the tape, and lets go of the tensors that its finished launches hold.
    pub fn flush_when_idle(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        let recorder = Arc::downgrade(self);
        let became_busy = self.became_busy.clone();
        async move {
            let mut seen = None;
            loop {
                tokio::time::sleep(IDLE).await;
                let Some(recorder) = recorder.upgrade() else { return };
                let recordings = recorder.state.lock().recordings;
                if seen.replace(recordings) != Some(recordings) || recorder.state.lock().tape.update.is_some()
                {
                    continue;
                }
                // The caller meets an error of the lease at its next read.
                if let Ok(sent) = recorder.send(Next::GoesOn, |state| Ok(state.flights.sent)).await {
                    drop(recorder.confirm(sent).await);
                }
                let is_quiet = recorder.stop_watching(recordings);
                drop(recorder);
                if is_quiet {
                    became_busy.notified().await;
                }
            }
        }
    }

    /// Gives an array for a tensor of this lease. From then on, only the recorder may write that.
    pub fn adopt(&self, tensor: Tensor) -> Array {
        let array = Array::new(tensor.spec().clone(), self.number, false);
        array.storage.memory.set(Ok(tensor));
        array
    }

    /// Only queues the upload, so the values must stay as they are from then on.
    pub fn upload(&self, values: &HostTensor) -> Result<Array> {
        self.state.lock().cuts.uploaded_bytes += values.spec().bytes();
        self.queue_upload(values)
    }

    fn queue_upload(&self, values: &HostTensor) -> Result<Array> {
        let array = self.adopt(self.client.upload(values)?);
        array.storage.memory.set_as_uploaded(true);
        Ok(array)
    }

    /// Returns once the values have arrived. The device runs what has been recorded meanwhile.
    pub async fn upload_and_wait(&self, values: &HostTensor) -> Result<Array> {
        // Launches keep what they read, so a loop over batches would otherwise hold all that it has dropped.
        let sent = self.send(Next::GoesOn, |state| Ok(state.flights.sent)).await?;
        self.confirm(sent.saturating_sub(1)).await?;
        let attempt = async || {
            let array = self.queue_upload(values)?;
            array.storage.memory.tensor()?.ready().await.map(|()| array)
        };
        match attempt().await {
            // The tape and the launches in flight may hold tensors that the program has dropped.
            Err(error) if matches!(error.reason(), Reason::OutOfMemory | Reason::QuotaExceeded) => {
                self.synchronize().await?;
                attempt().await
            }
            outcome => outcome,
        }
    }

    /// Says whether to [`flush`](Self::flush) before the next recording.
    pub fn is_due(&self) -> bool {
        let State { tape, cuts, flights, .. } = &mut *self.state.lock();
        tape.update.is_none() && cuts.is_due(&tape.values, flights.manner)
    }

    /// Records on the recorder's own tape. No other thread's operation comes between those that `work` records.
    pub fn record<T>(&self, work: impl FnOnce(&mut Tape) -> Result<T>) -> Result<T> {
        let state = &mut *self.state.lock();
        if let Some(ending) = &state.ending {
            return Err(ending.clone());
        }
        self.note_activity(state);
        work(&mut state.tape)
    }

    /// Gives a tape for a function, whose operations all go in one launch.
    pub fn trace(&self, is_frozen: bool) -> Tape {
        Tape::new(if is_frozen { Purpose::Frozen } else { Purpose::Function }, self.number)
    }

    /// Sends what has been recorded. It waits only if the caller is far ahead of the device.
    pub async fn flush(&self) -> Result<()> {
        self.send(Next::GoesOn, |_| Ok(())).await
    }

    /// Makes the writes from here to the next flush succeed or fail together. If they fail, these arrays are as they are now.
    pub async fn begin_update(&self, arrays: &[Array]) -> Result<()> {
        let has_written = |tape: &Tape| arrays.iter().any(|array| tape.has_written(array));
        if has_written(&self.state.lock().tape) {
            self.flush().await?;
        }
        self.record(|tape| {
            tape.update.get_or_insert(tape.values.len());
            Ok(())
        })
    }

    /// In training, returns the first error of the launches that are known to have failed since the last call.
    pub async fn take_failure(&self) -> Result<()> {
        let witnesses = self.state.lock().flights.failures.witnesses.clone();
        let count = witnesses.len();
        let first_error = async {
            for witness in witnesses {
                witness?.ready().await?;
            }
            Ok(())
        };
        let outcome = first_error.await;
        let failures = &mut self.state.lock().flights.failures;
        // If another launch has run again meanwhile, the next call looks at that one too.
        if failures.witnesses.len() == count {
            *failures = Default::default();
        }
        outcome
    }

    /// Refuses arguments that share memory with what the function writes.
    pub fn check(&self, function: &Frozen, arguments: &[Operand]) -> Result<()> {
        function.check(arguments, self.number)
    }

    /// Queues a function's call behind what has been recorded.
    pub async fn launch(&self, call: Call) -> Result<()> {
        if call.is_empty() {
            return Ok(());
        }
        let next = if call.program.has_own_effects { Next::Commits } else { Next::Launches };
        self.send(next, |state| state.flights.send_function(call)).await
    }

    /// Queues a call on copies of its state, so that it only gives its results.
    pub async fn rehearse(&self, call: &Call) -> Result<()> {
        // Only the call refers to a result that its caller has dropped.
        if call.outputs.iter().all(|memory| Arc::strong_count(memory) == 1) {
            return Ok(());
        }
        let mut call = call.clone();
        for position in call.program.written.clone() {
            let Source::Memory(memory) = &call.inputs[position] else { continue };
            let Some(state) = call.kept.iter().find(|storage| Arc::ptr_eq(&storage.memory, memory)) else {
                continue;
            };
            let copy = self.record(|tape| tape.copy(&Operand::Array(Array::of(state.clone()))))?;
            call.inputs[position] = Source::Memory(copy.storage.memory.clone());
            call.kept.push(copy.storage);
        }
        self.launch(call).await
    }

    pub async fn launch_frozen(&self, function: &Frozen, arguments: &[Operand]) -> Result<Vec<Array>> {
        function.check(arguments, self.number)?;
        let wholes = arguments.iter().map(|argument| self.whole(argument)).collect::<Result<Vec<_>>>()?;
        let (call, results) = function.bind(&wholes, self.number);
        self.launch(call).await?;
        for position in function.written_arguments() {
            if let Operand::Array(view) = &arguments[position]
                && !view.is_whole()
            {
                self.record(|tape| tape.write(view, &wholes[position]))?;
            }
        }
        Ok(results)
    }

    /// Queues a launch of a graph that neither has state nor donates an input.
    pub async fn launch_graph(
        &self,
        graph: &Graph,
        inputs: Vec<(String, Operand)>,
        times: u32,
    ) -> Result<Vec<(String, Array)>> {
        let wholes = self.wholes(inputs)?;
        let inputs = wholes.iter().map(|(name, operand)| (name.clone(), Source::of(operand))).collect();
        let mut launch = GraphLaunch { graph: graph.clone(), inputs, outputs: Vec::new(), times };
        let queue = |state: &mut State| {
            let made =
                Vec::from_iter(launch.queue()?.into_iter().map(|(name, tensor)| (name, self.adopt(tensor))));
            launch.outputs =
                made.iter().map(|(name, array)| (name.clone(), array.storage.memory.clone())).collect();
            state.flights.keep(launch);
            Ok(made)
        };
        self.send(Next::Launches, queue).await
    }

    /// Gives the operands for a command that the caller sends itself, once they have their values. A view is copied.
    pub async fn settled(
        &self,
        inputs: Vec<(String, Operand)>,
    ) -> Result<Vec<(String, telegpu_client::Operand)>> {
        let wholes = self.wholes(inputs)?;
        // `wholes` lives on, so that the copies count as in use.
        let resolve =
            |(name, operand): &(String, Operand)| Ok((name.clone(), Source::of(operand).operand()?));
        self.send(Next::Commits, |_| wholes.iter().map(resolve).collect()).await
    }

    /// Gives the tensor of an array that is no view, for such a command to overwrite.
    pub fn target(&self, array: &Array) -> Result<Tensor> {
        array.check_owner(self.number)?;
        if !array.is_whole() {
            return Err(Reason::InvalidRequest
                .error("a graph cannot overwrite a view; give it a copy, and assign that back"));
        }
        array.storage.memory.tensor()
    }

    pub async fn inspect(&self, call: &Call, profiles: bool) -> Result<Inspection> {
        if call.is_empty() {
            return Err(does_nothing());
        }
        let describe = |state: &mut State| {
            let built = state.flights.graphs.of(&call.program, false)?;
            let inspector = built.graph.inspect().profile(profiles);
            built.inputs(call).try_fold(inspector, |inspector, input| {
                input.map(|(name, operand)| inspector.input(name, operand))
            })
        };
        self.send(Next::Commits, describe).await?.await
    }

    pub async fn inspect_frozen(
        &self,
        function: &Frozen,
        arguments: &[Operand],
        profiles: bool,
    ) -> Result<Inspection> {
        function.check(arguments, self.number)?;
        let wholes = arguments.iter().map(|argument| self.whole(argument)).collect::<Result<Vec<_>>>()?;
        self.inspect(&function.bind(&wholes, self.number).0, profiles).await
    }

    /// Runs work that was taken off a tape, and brings its result here.
    pub async fn download_aside(&self, Aside { call, result }: Aside) -> Result<HostTensor> {
        if let Some(values) = self.state.lock().constants.get(&call) {
            return Ok(values);
        }
        self.client.room().await?;
        self.state.lock().flights.graphs.launch(&call, None)?;
        let values = result.storage.memory.tensor()?.download().await?;
        self.state.lock().constants.put(&call, &values);
        Ok(values)
    }

    /// Brings the arrays' values here, in one round trip.
    pub async fn download(&self, arrays: &[Array]) -> Result<Vec<HostTensor>> {
        let aside = self.state.lock().aside(arrays);
        // A failure shows again on the usual way, which knows what else it concerns.
        if let Some(aside) = aside
            && let Ok(values) = self.download_aside(aside).await
        {
            return Ok(vec![values]);
        }
        let in_order = |array: &Array| {
            array.check_owner(self.number)?;
            let is_all = array.layout.is_dense() && array.spec().elements() == array.storage.spec.elements();
            if is_all {
                Ok(array.clone())
            } else {
                self.record(|tape| tape.copy(&Operand::Array(array.clone())))
            }
        };
        let sources = arrays.iter().map(in_order).collect::<Result<Vec<_>>>()?;
        let start = |source: &Array| {
            source.storage.memory.tensor().and_then(|tensor| Ok((tensor.start_download()?, tensor)))
        };
        let downloads = self.read(|| Vec::from_iter(sources.iter().map(start))).await?;
        let mut all = Vec::new();
        for (download, array) in downloads.into_iter().zip(arrays) {
            let (download, tensor) = download?;
            let values = match download.await {
                // The tensor was never made, and the command that was to make it has the real cause.
                Err(error) if error.reason() == Reason::HandleNotFound => {
                    tensor.ready().await.and(Err(error))
                }
                outcome => outcome,
            }?;
            all.push(HostTensor::from_bytes(array.spec().clone(), values.bytes().clone())?);
        }
        Ok(all)
    }

    /// Waits for the operation that last wrote the array's storage, and returns its error.
    pub async fn wait(&self, array: &Array) -> Result<()> {
        array.check_owner(self.number)?;
        self.read(|| array.storage.memory.tensor()).await??.written().await
    }

    /// Waits for all work. An operation's failure shows only in the arrays that depend on it.
    pub async fn synchronize(&self) -> Result<()> {
        self.read(|| ()).await?;
        self.client.drain(0).await
    }

    /// Drops what has not been sent, and closes the lease.
    pub async fn close(&self) -> Result<()> {
        let closed = Reason::LeaseExpired.error("the lease was closed; connect again").with_lease_lost(true);
        self.state.lock().ending.get_or_insert(closed);
        self.client.clone().close().await
    }

    /// Counts the graphs that it has created, and the launches of them.
    pub fn counts(&self) -> (u64, u64) {
        let graphs = &self.state.lock().flights.graphs;
        (graphs.created, graphs.launches)
    }

    fn wholes(&self, inputs: Vec<(String, Operand)>) -> Result<Vec<(String, Operand)>> {
        inputs.into_iter().map(|(name, operand)| Ok((name, self.whole(&operand)?))).collect()
    }

    fn whole(&self, operand: &Operand) -> Result<Operand> {
        match operand {
            Operand::Array(array) if !array.is_whole() => {
                self.record(|tape| tape.copy(operand)).map(Operand::Array)
            }
            Operand::Array(array) => array.check_owner(self.number).map(|()| operand.clone()),
            Operand::Host(_) => Ok(operand.clone()),
        }
    }

    /// Calls `start` right behind the recorded work, and again if that work then has to run again.
    async fn read<T>(&self, mut start: impl FnMut() -> T) -> Result<T> {
        loop {
            let (started, sent, replays) = self
                .send(Next::Waits, |state| Ok((start(), state.flights.sent, state.flights.replays)))
                .await?;
            if self.confirm(sent).await? == replays {
                return Ok(started);
            }
        }
    }

    /// Sends the tape, and calls `then` before any other thread can send more.
    async fn send<T>(&self, next: Next, then: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        loop {
            self.client.room().await?;
            let oldest = {
                let state = &mut *self.state.lock();
                if let Some(ending) = &state.ending {
                    return Err(ending.clone());
                }
                if state.try_to_send(next, self.number) {
                    let outcome = then(state);
                    if next == Next::Launches {
                        self.note_activity(state);
                    }
                    return outcome;
                }
                state.flights.oldest()
            };
            if let Some((number, outcome)) = oldest {
                let has_succeeded = outcome.await?;
                self.state.lock().flights.conclude(number, has_succeeded);
            }
        }
    }

    /// Waits until the flights before this number have ended, and returns how many replays there have been.
    async fn confirm(&self, end: u64) -> Result<u64> {
        loop {
            let (number, outcome) = {
                let flights = &mut self.state.lock().flights;
                match flights.oldest().filter(|&(number, _)| number < end) {
                    Some(oldest) => oldest,
                    None => {
                        flights.note_wait();
                        return Ok(flights.replays);
                    }
                }
            };
            let has_succeeded = outcome.await?;
            self.state.lock().flights.conclude(number, has_succeeded);
        }
    }

    fn note_activity(&self, state: &mut State) {
        state.recordings += 1;
        if !std::mem::replace(&mut state.is_watched, true) {
            self.became_busy.notify_one();
        }
    }

    fn stop_watching(&self, recordings: u64) -> bool {
        let state = &mut *self.state.lock();
        state.is_watched = state.recordings != recordings;
        !state.is_watched
    }
}
