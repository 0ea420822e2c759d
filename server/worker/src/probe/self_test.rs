//! Real work on one device, stage by stage, through the code that workers run.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_compute::cpu::Cpu;
use telegpu_compute::rig::Rig;
use telegpu_compute::{Backend, Work};
use telegpu_cuda::Cuda;
use telegpu_graph::DType::{self, *};
use telegpu_graph::{Graph, GraphDef, HostTensor, NodeDef, Result, TensorSpec, refuse};

use super::{Event, SelfTest, skip, stage, stress, tell};
use crate::messages::BackendKind;

const SIZE: u64 = 64;
const COPY_ELEMENTS: u64 = 1 << 20;
/// Operands and result, and the oldest card that multiplies them.
const GEMMS: [(DType, DType, i32); 6] =
    [(F64, F64, 0), (F32, F32, 0), (F16, F16, 0), (BF16, BF16, 80), (I8, I32, 61), (F8E4M3, F32, 89)];

impl SelfTest {
    /// In the order in which they run.
    pub fn stages(&self) -> Vec<String> {
        let first = ["load", "initialise", "allocate", "copy", "built-in kernel", "compiled kernel"];
        let gemms = GEMMS.map(|(operands, ..)| format!("gemm {operands}"));
        let last = ["capture and replay"].iter().chain(stress::STAGES.iter().filter(|_| self.is_full));
        first.map(str::to_owned).into_iter().chain(gemms).chain(last.map(|name| name.to_string())).collect()
    }
}

pub fn run(request: &SelfTest) {
    let libraries = &request.libraries;
    match request.backend {
        BackendKind::Cpu => {
            skip("load", "the CPU needs no library");
            let rig = stage("initialise", |_| Rig::new(Cpu::new(1)));
            rig.and_then(|rig| {
                exercise(&rig, request, || skip("compiled kernel", "the CPU runs no CUDA C++"))
            });
        }
        BackendKind::Cuda => {
            let open = |_: &mut _| Rig::new(Cuda::open(libraries, request.device)?);
            let Some(rig) = stage("load", |_| libraries.load()).and_then(|()| stage("initialise", open))
            else {
                return;
            };
            exercise(&rig, request, || match libraries.nvrtc {
                Some(_) => drop(stage("compiled kernel", |detail| {
                    compiled_kernel(&rig, request).map(|kind| *detail = kind)
                })),
                None => skip("compiled kernel", "no working NVRTC"),
            });
        }
    }
}

/// Stops early if the device cannot hold data, since no later stage could tell anything.
fn exercise<B: Backend>(rig: &Rig<B>, request: &SelfTest, compile: impl FnOnce()) -> Option<()> {
    let buffer = stage("allocate", |_| {
        rig.backend.memory().map(|memory| tell(Event::Memory(memory.free, memory.total)))?;
        rig.allocate(4 * COPY_ELEMENTS)
    })?;
    stage("copy", |_| {
        let values = HostTensor::new([COPY_ELEMENTS], Vec::from_iter(1..=COPY_ELEMENTS as i32))?;
        rig.write(&buffer, values.bytes())?;
        expect(&rig.read(&buffer, values.spec())?, values.iter_f64())
    })?;
    stage("built-in kernel", |_| built_in_kernel(rig));
    compile();
    let sm = rig.backend.describe().sm().unwrap_or(i32::MAX);
    for (operands, result, oldest) in GEMMS {
        let name = format!("gemm {operands}");
        if sm < oldest {
            skip(&name, &format!("needs sm_{oldest}"));
        } else {
            stage(&name, |_| gemm(rig, operands, result));
        }
    }
    stage("capture and replay", |_| replay(rig));
    request.is_full.then(|| stress::run(rig, request.backend))
}

pub fn expect(got: &HostTensor, expected: impl IntoIterator<Item = f64>) -> Result<()> {
    if let Some((at, (got, expected))) =
        got.iter_f64().zip(expected).enumerate().find(|(_, (got, expected))| got != expected)
    {
        refuse!(DeviceFault, "element {at} is {got} where {expected} is right");
    }
    Ok(())
}

/// Up to `bound` either way. They are small enough for every sum to be exact in any type.
pub fn integers(seed: u64, size: u64, bound: i32) -> Vec<f64> {
    let mut random = SmallRng::seed_from_u64(seed);
    (0..size * size).map(|_| random.random_range(-bound..=bound).into()).collect()
}

pub fn matrix(values: &[f64], dtype: DType) -> Result<HostTensor> {
    HostTensor::new([values.len().isqrt() as u64; 2], values)?.cast(dtype)
}

/// `A · Bᵀ`, the one layout that every type takes as it is.
pub fn product(operands: DType, result: DType, size: u64) -> Result<Graph> {
    let node = NodeDef::new("c", "Gemm", ["a", "b"]).with("trans_b", true);
    let node = if operands.is_fp8() { node.with("output_dtype", result) } else { node };
    let inputs = GraphDef::default().input("a", operands, [size, size]).input("b", operands, [size, size]);
    Graph::check(&inputs.node(node).output("c"))
}

fn reference(a: &[f64], b: &[f64]) -> Vec<f64> {
    let rows = |matrix| <[f64]>::chunks(matrix, SIZE as usize);
    rows(a)
        .flat_map(|left| rows(b).map(move |right| left.iter().zip(right).map(|(x, y)| x * y).sum()))
        .collect()
}

fn built_in_kernel<B: Backend>(rig: &Rig<B>) -> Result<()> {
    let graph =
        GraphDef::default().input("x", F32, [SIZE, SIZE]).node(NodeDef::new("y", "Relu", ["x"])).output("y");
    let values = integers(0, SIZE, 1000);
    let job = rig.prepare(&Graph::check(&graph)?, &[matrix(&values, F32)?])?;
    rig.finish(job.body())?;
    expect(&rig.result(&job)?, values.iter().map(|value| value.max(0.0)))
}

fn compiled_kernel(rig: &Rig<Cuda>, request: &SelfTest) -> Result<String> {
    let spec = TensorSpec::new(I32, [SIZE])?;
    let buffer = rig.allocate(spec.bytes())?;
    let kind = rig.backend.run_trial_kernel(&request.libraries, &rig.stream, &buffer)?;
    expect(&rig.read(&buffer, &spec)?, (0..SIZE).map(|at| (at * at) as f64)).map(|()| kind)
}

fn gemm<B: Backend>(rig: &Rig<B>, operands: DType, result: DType) -> Result<()> {
    // The next narrower type would lose these factors' last bits.
    let factor = match operands {
        F64 => 1e9 + 0.5,
        F32 => 1024.5,
        _ => 1.0,
    };
    let (a, b) =
        (Vec::from_iter(integers(1, SIZE, 2).iter().map(|value| value * factor)), integers(2, SIZE, 2));
    let job =
        rig.prepare(&product(operands, result, SIZE)?, &[matrix(&a, operands)?, matrix(&b, operands)?])?;
    rig.finish(job.body())?;
    expect(&rig.result(&job)?, reference(&a, &b))
}

/// Each replay gets a new operand, so that neither a stale result nor work done while capturing can pass.
fn replay<B: Backend>(rig: &Rig<B>) -> Result<()> {
    let b = integers(3, SIZE, 2);
    let job = rig.prepare(&product(F32, F32, SIZE)?, &[matrix(&b, F32)?, matrix(&b, F32)?])?;
    let instance = rig.backend.instantiate(&job.program, &job.bindings)?;
    (4..7).map(|seed| integers(seed, SIZE, 2)).try_for_each(|a| {
        rig.write(&job.bindings.inputs[0], matrix(&a, F32)?.bytes())?;
        rig.finish(Work::Replay { instance: &instance, times: 1, status: None })?;
        expect(&rig.result(&job)?, reference(&a, &b))
    })
}
