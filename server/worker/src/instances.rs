//! A cached plan with its instances, each of which has one set of tensor addresses built in.

use std::collections::{HashSet, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use telegpu_compiler::{Backend, Bindings, Buffer};
use telegpu_graph::{Result, refuse};
use telegpu_ipc::SentGraph;
use telegpu_ipc::messages::CacheLimits;

use crate::disposal::BySegment;
use crate::loading::Loaded;
use crate::planning::Notice;
use crate::prepared::Prepared;
use crate::streams::JobRef;
use crate::verdict::Verdict;

/// An estimate of what the driver holds for each step of an instance, on the host and the device.
const INSTANCE_BYTES_PER_STEP: u64 = 8192;

/// What each input and output takes in an instance's binding key and bindings, and in the keys that it overwrote.
const INSTANCE_BYTES_PER_ARGUMENT: u64 = 192;

/// What differs between the runs of one plan.
pub struct Arguments<B: Backend> {
    pub inputs: Vec<Rc<B::Buffer>>,
    pub outputs: Vec<Rc<B::Buffer>>,
    pub scalars: Rc<[f64]>,
}

/// The addresses and scalars that are built into an instance. Two keys are equal if those are.
pub struct BindingKey<B: Backend> {
    words: Vec<u64>,
    pub inputs: Vec<Weak<B::Buffer>>,
    pub outputs: Vec<Weak<B::Buffer>>,
}

impl<B: Backend> Arguments<B> {
    pub fn binding_key(&self) -> BindingKey<B> {
        let addresses = self.inputs.iter().chain(&self.outputs).map(|buffer| buffer.address());
        let [inputs, outputs] =
            [&self.inputs, &self.outputs].map(|buffers| buffers.iter().map(Rc::downgrade).collect());
        BindingKey {
            words: addresses.chain(self.scalars.iter().map(|scalar| scalar.to_bits())).collect(),
            inputs,
            outputs,
        }
    }
}

impl<B: Backend> BindingKey<B> {
    /// Returns whether the key was made from these very buffers and scalars. Unlike making a key to compare,
    /// this allocates nothing.
    pub fn is_of(&self, arguments: &Arguments<B>) -> bool {
        let are_same = |known: &[Weak<B::Buffer>], given: &[Rc<B::Buffer>]| {
            known.iter().map(Weak::as_ptr).eq(given.iter().map(Rc::as_ptr))
        };
        let scalars = &self.words[self.inputs.len() + self.outputs.len()..];
        are_same(&self.inputs, &arguments.inputs)
            && are_same(&self.outputs, &arguments.outputs)
            && scalars.iter().copied().eq(arguments.scalars.iter().map(|scalar| scalar.to_bits()))
    }
}

impl<B: Backend> PartialEq for BindingKey<B> {
    fn eq(&self, other: &Self) -> bool {
        self.words == other.words
    }
}

impl<B: Backend> Default for BindingKey<B> {
    fn default() -> Self {
        Self { words: Vec::new(), inputs: Vec::new(), outputs: Vec::new() }
    }
}

/// The memory that a run needs beside its inputs and outputs. No two runs that overlap share it.
pub struct Scratch<B: Backend> {
    pub buffers: Vec<Rc<B::Buffer>>,
    pub workspace: Rc<B::Buffer>,
}

impl<B: Backend> Scratch<B> {
    /// Takes buffers that were allocated with a plan's `scratch_sizes`, of which the last is the workspace.
    pub fn of(mut buffers: Vec<Rc<B::Buffer>>) -> Result<Self> {
        let Some(workspace) = buffers.pop() else { refuse!(Internal, "there is no workspace") };
        Ok(Self { buffers, workspace })
    }

    pub fn bind(&self, Arguments { inputs, outputs, scalars }: &Arguments<B>) -> Bindings<B::Buffer> {
        Bindings {
            inputs: inputs.clone(),
            outputs: outputs.clone(),
            scratch: self.buffers.clone(),
            workspace: self.workspace.clone(),
            scalars: scalars.clone(),
        }
    }
}

/// A segment as the device has captured it. Each is made, or brought up to date, only when its turn comes.
pub struct Capture<B: Backend> {
    pub executable: Option<Rc<B::Instance>>,
    /// Whether it has other addresses or scalars built in than its instance is bound to.
    pub is_stale: bool,
    /// Whether the segment's setup tasks have yet to write their constants into the instance's scratch.
    pub needs_setup: bool,
}

pub struct Instance<B: Backend> {
    pub captures: BySegment<Capture<B>>,
    pub binding_key: BindingKey<B>,
    pub last_job: JobRef<B>,
    /// It lapses if the instance has given its scratch up, and no run uses that any more.
    scratch: Weak<Scratch<B>>,
    kept_scratch: Option<Rc<Scratch<B>>>,
    scratch_addresses: Vec<u64>,
}

impl<B: Backend> Instance<B> {
    /// Makes an instance that has captured nothing yet, and has no scratch.
    pub fn new(segments: usize) -> Self {
        let capture = || Capture { executable: None, is_stale: false, needs_setup: true };
        Self {
            captures: BySegment(std::iter::repeat_with(capture).take(segments).collect()),
            binding_key: BindingKey::default(),
            last_job: Weak::new(),
            scratch: Weak::new(),
            kept_scratch: None,
            scratch_addresses: Vec::new(),
        }
    }

    pub fn scratch(&self) -> Option<Rc<Scratch<B>>> {
        self.scratch.upgrade()
    }

    pub fn has_scratch(&self) -> bool {
        self.scratch.strong_count() > 0
    }

    /// Gives the instance new scratch. The pool often hands out the same addresses again, which spares an update.
    pub fn move_to(&mut self, scratch: Scratch<B>) -> Rc<Scratch<B>> {
        let buffers = scratch.buffers.iter().chain([&scratch.workspace]);
        let addresses = Vec::from_iter(buffers.map(|buffer| buffer.address()));
        for capture in self.captures.iter_mut() {
            capture.is_stale |= addresses != self.scratch_addresses;
            capture.needs_setup = true;
        }
        self.scratch_addresses = addresses;
        let scratch = Rc::new(scratch);
        self.scratch = Rc::downgrade(&scratch);
        self.kept_scratch.insert(scratch).clone()
    }

    /// Binds the instance to other arguments, and returns the key that it had.
    pub fn rebind(&mut self, binding_key: BindingKey<B>) -> BindingKey<B> {
        self.captures.iter_mut().for_each(|capture| capture.is_stale = true);
        std::mem::replace(&mut self.binding_key, binding_key)
    }
}

pub struct CachedPlan<B: Backend> {
    pub loaded: Rc<Loaded<B>>,
    /// The host memory that the plan holds even without an instance, its key included.
    pub host_bytes: u64,
    /// How many inputs and outputs a run binds.
    pub arguments: usize,
    pub scalars: Rc<[f64]>,
    pub notice: Option<Notice>,
    pub has_run: bool,
    /// This is `None` once the plan has been tuned.
    pub tuning: Option<Tuning>,
    /// The plan's instances, with the least recently used first.
    pub instances: Vec<Instance<B>>,
    /// The bindings that recent updates replaced. One that is asked for again gets an instance of its own.
    pub overwritten: VecDeque<BindingKey<B>>,
}

#[derive(Clone, Copy)]
pub struct Tuning {
    /// The next step is due once the plan has taken this much of the device's time.
    pub due: Duration,
    /// The segments before this one have nothing left to try.
    pub segment: usize,
}

impl Tuning {
    /// Trials take some tenths of a second in all, so only a plan that has run for longer is likely to repay them.
    pub const FIRST: Self = Self { due: Duration::from_secs(1), segment: 0 };
}

impl<B: Backend> CachedPlan<B> {
    /// Counts what an instance takes beside its scratch.
    fn capture_bytes(&self) -> u64 {
        self.loaded.tasks as u64 * INSTANCE_BYTES_PER_STEP
            + self.arguments as u64 * INSTANCE_BYTES_PER_ARGUMENT
    }

    fn instance_bytes(&self) -> u64 {
        self.loaded.scratch_bytes().saturating_add(self.loaded.workspace_bytes + self.capture_bytes())
    }

    pub fn bytes(&self) -> u64 {
        let with_scratch = self.instances.iter().filter(|instance| instance.kept_scratch.is_some()).count();
        let without = (self.instances.len() - with_scratch) as u64;
        let bytes = self.instance_bytes().saturating_mul(with_scratch as u64);
        bytes.saturating_add(without * self.capture_bytes() + self.host_bytes)
    }

    /// Keeps only the latest instance, and lets its scratch go once no run uses that.
    pub fn give_up_scratch(&mut self) {
        self.instances.drain(..self.instances.len().saturating_sub(1));
        self.instances.iter_mut().for_each(|instance| instance.kept_scratch = None);
    }

    /// Returns whether one more instance would serve this binding better than updating one.
    pub fn should_grow(&self, binding_key: &BindingKey<B>, limits: &CacheLimits) -> bool {
        self.has_room(limits) && (self.idle_instance().is_none() || self.overwritten.contains(binding_key))
    }

    pub fn has_room(&self, limits: &CacheLimits) -> bool {
        self.instances.len() < limits.instances_per_plan
            && self.bytes().saturating_add(self.instance_bytes()) <= limits.bytes
    }

    pub fn idle_instance(&self) -> Option<usize> {
        self.instances.iter().position(|instance| instance.last_job.strong_count() == 0)
    }
}

/// A run of which not all segments have been started.
pub struct OpenRun<B: Backend> {
    pub launch: Rc<Prepared>,
    pub loaded: Rc<Loaded<B>>,
    pub instance: Instance<B>,
    pub memory: Rc<(Arguments<B>, Rc<Scratch<B>>)>,
    pub verdict: Option<Rc<Verdict>>,
    pub is_cache_hit: bool,
}

/// An inspection of which not all segments have been described.
pub struct OpenInspection<B: Backend> {
    pub graph: Arc<SentGraph>,
    pub loaded: Rc<Loaded<B>>,
    pub bindings: Bindings<B::Buffer>,
    /// The kernels whose source has been sent.
    pub shown_kernels: HashSet<String>,
}
