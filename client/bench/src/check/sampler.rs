//! Looks at a few elements of a result on the device, since downloading it would be a load of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use telegpu_client::{Client, DType, Graph, GraphBuilder, HostTensor, Result, Tensor, TensorSpec};

/// An output holds this value until a request writes it. A type that cannot hold it takes its nearest value.
const BLANK: f64 = -57_344.0;

pub struct Sampler {
    gpu: Client,
    graphs: Mutex<HashMap<(Job, TensorSpec), Graph>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Job {
    Pick,
    Blank,
}

/// Tensors on the device that every request overwrites with the same results.
pub struct Outputs {
    tensors: Vec<Tensor>,
    /// This is set once a request has been queued since the tensors were last blanked.
    are_written: AtomicBool,
}

impl Outputs {
    pub fn for_writing(&self) -> &[Tensor] {
        self.are_written.store(true, Relaxed);
        &self.tensors
    }
}

type Sample = BoxFuture<'static, Result<Vec<f64>>>;

impl Sampler {
    pub fn new(gpu: Client) -> Self {
        Self { gpu, graphs: Mutex::default() }
    }

    pub fn outputs<'a>(&self, specs: impl IntoIterator<Item = &'a TensorSpec>) -> Result<Arc<Outputs>> {
        let mut tensors = Vec::new();
        for spec in specs {
            tensors.extend(self.graph(Job::Blank, spec)?.launch().resident()?.into_values());
        }
        Ok(Arc::new(Outputs { tensors, are_written: false.into() }))
    }

    pub fn sample(&self, tensors: &[Tensor], positions: &[Vec<u64>]) -> Result<Vec<Sample>> {
        let sample = |(tensor, positions): (&Tensor, &Vec<u64>)| -> Result<Sample> {
            let positions = Vec::from_iter(positions.iter().map(|&position| position as i64));
            let positions = HostTensor::new([positions.len() as u64], positions)?;
            let launch = self.graph(Job::Pick, tensor.spec())?.launch();
            let pending = launch.input("values", tensor).input("positions", positions).submit()?;
            Ok(Box::pin(async { Ok(pending.await?.get("picked")?.to_f64_vec()) }))
        };
        tensors.iter().zip(positions).map(sample).collect()
    }

    /// Samples the outputs and then blanks them, since one right answer would otherwise pass every later check. Gives
    /// `None` if they are still blank.
    pub fn sample_and_blank(&self, outputs: &Outputs, positions: &[Vec<u64>]) -> Result<Option<Vec<Sample>>> {
        if !outputs.are_written.swap(false, Relaxed) {
            return Ok(None);
        }
        let samples = self.sample(&outputs.tensors, positions)?;
        let blank = |(tensor, sample): (&Tensor, Sample)| -> Result<Sample> {
            let blanked = self.graph(Job::Blank, tensor.spec())?.launch().output("blank", tensor).submit()?;
            Ok(Box::pin(async { blanked.await.and(sample.await) }))
        };
        outputs.tensors.iter().zip(samples).map(blank).collect::<Result<_>>().map(Some)
    }

    fn graph(&self, job: Job, spec: &TensorSpec) -> Result<Graph> {
        let key = (job, spec.clone());
        let mut graphs = self.graphs.lock();
        if let Some(graph) = graphs.get(&key) {
            return Ok(graph.clone());
        }
        let graph = GraphBuilder::default();
        match job {
            Job::Pick => graph
                .input("values", spec.dtype(), spec.shape().iter().copied())
                .reshape(&[-1])
                .gather(graph.input("positions", DType::I64, ["count"]), 0)
                .output("picked"),
            Job::Blank => {
                let extents = Vec::from_iter(spec.shape().iter().map(|&extent| extent as i64));
                let shape = graph.constant(HostTensor::new([extents.len() as u64], extents)?);
                graph
                    .constant(HostTensor::new([], [BLANK])?.cast(spec.dtype())?)
                    .expand(shape)
                    .output("blank")
            }
        };
        Ok(graphs.entry(key).or_insert(self.gpu.build_graph(&graph)?).clone())
    }
}
