//! The stages that a plan goes through before it can run: planned and compiled, partly loaded, and loaded.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use telegpu_compiler::ir::{Plan, Step};
use telegpu_compiler::{Backend, Compiler};
use telegpu_graph::device::Rates;
use telegpu_graph::{Known, Result};
use telegpu_ipc::messages::{Detail, PlanSummary};

use crate::disposal::BySegment;
use crate::graphs::Source;
use crate::meter::Pace;

/// A plan with its kernels compiled. Any thread can make this.
pub struct Planned<C: Compiler> {
    plan: Plan,
    /// The code and the estimated time of each segment.
    segments: Vec<(C::Code, Duration)>,
    host_bytes: u64,
    has_callers_kernels: bool,
}

pub struct Loading<B: Backend> {
    pub loaded: Loaded<B>,
    left: std::vec::IntoIter<(<B::Compiler as Compiler>::Code, Duration)>,
    /// How much of the worker's time it has taken.
    pub time: Duration,
}

pub struct Loaded<B: Backend> {
    pub plan: Plan,
    pub segments: BySegment<Rc<LoadedSegment<B>>>,
    /// The segments never overlap, so they share one workspace.
    pub workspace_bytes: u64,
    pub host_bytes: u64,
    pub tasks: usize,
    pub has_callers_kernels: bool,
    /// How much of the device's time its runs have taken.
    pub device_time: Cell<Duration>,
}

pub struct LoadedSegment<B: Backend> {
    pub program: B::Program,
    pub pace: Pace,
    estimate: Duration,
}

impl<C: Compiler> Planned<C> {
    pub fn of(
        compiler: &C,
        rates: &Rates,
        source: Source,
        inputs: &[Known],
        aliased: &[bool],
    ) -> Result<Self> {
        let plan = compiler.plan(source.graph()?, inputs, aliased)?.cut(rates);
        let estimates = plan.segments.iter().map(|segment| segment.estimate(rates));
        let segments = compiler.compile(&plan)?.into_iter().zip(estimates).collect();
        let has_callers_kernels = plan.tasks().any(|task| matches!(task.step, Step::Kernel(_)));
        Ok(Self { segments, host_bytes: plan.host_bytes(), has_callers_kernels, plan })
    }
}

impl<B: Backend> Loading<B> {
    pub fn new(Planned { plan, segments, host_bytes, has_callers_kernels }: Planned<B::Compiler>) -> Self {
        let tasks = plan.segments.iter().map(|segment| segment.tasks.len()).sum();
        let loaded = Loaded {
            plan,
            segments: BySegment(Vec::new()),
            workspace_bytes: 0,
            host_bytes,
            tasks,
            has_callers_kernels,
            device_time: Cell::default(),
        };
        Self { loaded, left: segments.into_iter(), time: Duration::ZERO }
    }

    pub fn is_complete(&self) -> bool {
        self.left.len() == 0
    }

    /// Returns how long it took.
    pub fn load_a_segment(&mut self, backend: &B) -> Result<Duration> {
        let start = Instant::now();
        if let Some((code, estimate)) = self.left.next() {
            let compiled = backend.load(code)?;
            self.loaded.workspace_bytes = compiled.workspace_bytes.max(self.loaded.workspace_bytes);
            self.loaded.host_bytes += compiled.host_bytes + size_of::<LoadedSegment<B>>() as u64;
            self.loaded.segments.push(LoadedSegment::new(compiled.program, estimate));
        }
        let time = start.elapsed();
        self.time += time;
        Ok(time)
    }
}

impl<B: Backend> LoadedSegment<B> {
    fn new(program: B::Program, estimate: Duration) -> Rc<Self> {
        Rc::new(Self { program, pace: Pace::default(), estimate })
    }
}

impl<B: Backend> Drop for Loaded<B> {
    fn drop(&mut self) {
        // Freeing thousands of tasks at once would take milliseconds.
        drop(BySegment(std::mem::take(&mut self.plan.segments)));
    }
}

impl<B: Backend> Loaded<B> {
    /// Returns the plan with the quicker algorithms that have been found since it was loaded, if there are any.
    pub fn retuned(&self, backend: &B) -> Option<Self> {
        let retuned = Vec::from_iter(self.segments.iter().map(|segment| backend.retune(&segment.program)));
        let workspace_bytes = retuned.iter().flatten().map(|compiled| compiled.workspace_bytes).max()?;
        let segments = self.segments.iter().zip(retuned).map(|(old, new)| {
            new.map_or_else(|| old.clone(), |compiled| LoadedSegment::new(compiled.program, old.estimate))
        });
        Some(Self {
            plan: self.plan.clone(),
            segments: BySegment(segments.collect()),
            workspace_bytes: workspace_bytes.max(self.workspace_bytes),
            device_time: self.device_time.clone(),
            ..*self
        })
    }

    /// Lists the sizes of the scratch buffers, and last that of the workspace.
    pub fn scratch_sizes(&self) -> Vec<u64> {
        self.plan.scratch_bytes.iter().copied().chain([self.workspace_bytes]).collect()
    }

    /// Leaves the workspace out.
    pub fn scratch_bytes(&self) -> u64 {
        self.plan.scratch_bytes.iter().fold(0, |sum, &bytes| bytes.saturating_add(sum))
    }

    pub fn describe(&self) -> Detail {
        let segments = self.segments.iter().map(|segment| segment.estimate).collect();
        Detail::Planned(Box::new(PlanSummary { scratch_bytes: self.scratch_bytes(), segments }))
    }
}
