//! Runs real work on one device, stage by stage, through the code that workers run.

use telegpu_compiler::harness::Harness;
use telegpu_compiler::{Backend, Work};
use telegpu_cuda::{Cuda, Options};
use telegpu_graph::DType::*;
use telegpu_graph::{DType, HostTensor, Result};
use telegpu_ipc::messages::BackendKind;

use super::samples::{convolution_layer, expect, integers, matrix, product, relu};
use super::stages::{skip, stage, tell};
use super::{Event, SelfTest, stress};

const SIZE: u64 = 64;
const COPY_ELEMENTS: u64 = 1 << 20;
/// The GEMMs to test: the operands' type, the result's type, and the oldest compute capability that supports them.
const GEMMS: [(DType, DType, i32); 6] =
    [(F64, F64, 0), (F32, F32, 0), (F16, F16, 0), (BF16, BF16, 80), (I8, I32, 61), (F8E4M3, F32, 89)];

impl SelfTest {
    /// Returns the names of the stages, in the order in which they run.
    pub fn stages(&self) -> Vec<String> {
        let first = ["load", "initialise", "allocate", "copy", "compiled kernel"];
        let gemms = GEMMS.map(|(operands, ..)| format!("gemm {operands}"));
        let last = ["convolution", "capture and replay"]
            .iter()
            .chain(stress::STAGES.iter().filter(|_| self.is_full));
        first.map(str::to_owned).into_iter().chain(gemms).chain(last.map(|name| name.to_string())).collect()
    }
}

pub fn run<B: Backend>(request: &SelfTest, cpu: fn() -> B) {
    let libraries = &request.libraries;
    match request.backend {
        BackendKind::Cpu => {
            skip("load", "the CPU needs no library");
            let Some(harness) = stage("initialise", |_| Harness::new(cpu())) else { return };
            exercise(&harness, request, "interpreted".to_owned());
        }
        BackendKind::Cuda => {
            let open = |_: &mut _| Harness::new(Cuda::open(libraries, request.device, Options::default())?);
            let Some(harness) = stage("load", |_| libraries.load()).and_then(|()| stage("initialise", open))
            else {
                return;
            };
            exercise(&harness, request, harness.backend.kind_of_images());
        }
    }
}

/// Runs the stages that need an open device. It stops early if the device cannot hold data, since no later
/// stage could tell anything.
fn exercise<B: Backend>(harness: &Harness<B>, request: &SelfTest, kind_of_images: String) -> Option<()> {
    let buffer = stage("allocate", |_| {
        let memory = harness.backend.memory()?;
        tell(Event::Memory(memory.free, memory.total));
        harness.allocate(4 * COPY_ELEMENTS)
    })?;
    stage("copy", |_| {
        let values = HostTensor::new([COPY_ELEMENTS], Vec::from_iter(1..1 + COPY_ELEMENTS as i32))?;
        harness.write(&buffer, values.bytes())?;
        let copy = harness.read(&buffer, values.spec())?;
        // Comparing the bytes is far quicker, and comparing the numbers names the first wrong one.
        if copy == values { Ok(()) } else { expect(&copy, values.iter_f64()) }
    })?;
    stage("compiled kernel", |detail| generated_kernel(harness).map(|()| *detail = kind_of_images));
    let sm = harness.backend.describe().sm().unwrap_or(i32::MAX);
    for (operands, result, oldest) in GEMMS {
        let name = format!("gemm {operands}");
        if sm < oldest {
            skip(&name, &format!("needs sm_{oldest}"));
        } else {
            stage(&name, |_| gemm(harness, operands, result));
        }
    }
    if request.backend == BackendKind::Cuda && request.libraries.cudnn.is_none() {
        skip("convolution", "without cuDNN, it is made of the kernels above");
    } else {
        stage("convolution", |detail| convolution(harness, detail));
    }
    stage("capture and replay", |_| replay(harness));
    if request.is_full {
        stress::run(harness, request.backend);
    }
    Some(())
}

fn reference(a: &[f64], b: &[f64]) -> Vec<f64> {
    let rows = |matrix| <[f64]>::chunks(matrix, SIZE as usize);
    rows(a)
        .flat_map(|left| rows(b).map(move |right| left.iter().zip(right).map(|(x, y)| x * y).sum()))
        .collect()
}

fn generated_kernel<B: Backend>(harness: &Harness<B>) -> Result<()> {
    let values = integers(0, SIZE, 1000);
    let job = harness.prepare(&relu(&[SIZE, SIZE])?, &[matrix(&values, F32)?])?;
    harness.finish(job.body())?;
    expect(&harness.result(&job)?, values.iter().map(|value| value.max(0.0)))
}

fn gemm<B: Backend>(harness: &Harness<B>, operands: DType, result: DType) -> Result<()> {
    // These factors expose a GEMM that computes in the next narrower type, which would lose their last bits.
    let factor = match operands {
        F64 => 1e9 + 0.5,
        F32 => 1024.5,
        _ => 1.0,
    };
    let a = Vec::from_iter(integers(1, SIZE, 2).iter().map(|value| value * factor));
    let b = integers(2, SIZE, 2);
    let job = harness
        .prepare(&product(operands, result, SIZE)?, &[matrix(&a, operands)?, matrix(&b, operands)?])?;
    harness.finish(job.body())?;
    expect(&harness.result(&job)?, reference(&a, &b))
}

/// The pixels have more bits than TF32 does, which exposes a convolution that rounds them.
fn convolution<B: Backend>(harness: &Harness<B>, detail: &mut String) -> Result<()> {
    const CHANNELS: usize = 16;
    const SIDE: usize = 16;
    const TAPS: usize = 3;
    let pixels = Vec::from_iter(integers(7, SIZE, 2).iter().map(|value| value * 1024.5));
    let weights = integers(8, (CHANNELS * TAPS) as u64, 2);
    let tensor = |shape: [usize; 4], values: &[f64]| {
        HostTensor::new(shape.map(|extent| extent as u64), values)?.cast(F32)
    };
    let image = tensor([1, SIDE, SIDE, CHANNELS], &pixels)?;
    let filters = tensor([CHANNELS, TAPS, TAPS, CHANNELS], &weights)?;
    let job = harness.prepare(&convolution_layer(image.spec(), filters.spec())?, &[image, filters])?;
    *detail = harness.backend.notes(&job.program).join(" ");
    harness.finish(job.body())?;

    let response = |filter: &[f64], corner: usize| -> f64 {
        let rows = filter.chunks(TAPS * CHANNELS).zip(pixels[corner * CHANNELS..].chunks(SIDE * CHANNELS));
        rows.flat_map(|(weights, pixels)| weights.iter().zip(pixels))
            .map(|(weight, pixel)| weight * pixel)
            .sum()
    };
    let steps = SIDE - TAPS + 1;
    let corners = (0..steps * steps).map(|step| step / steps * SIDE + step % steps);
    let filters = || weights.chunks(TAPS * TAPS * CHANNELS);
    let expected = corners.flat_map(|corner| filters().map(move |filter| response(filter, corner).max(0.0)));
    expect(&harness.result(&job)?, expected)
}

/// Tests capture and replay. Each replay gets a new operand, so that neither a stale result nor work done
/// while capturing can pass.
fn replay<B: Backend>(harness: &Harness<B>) -> Result<()> {
    let b = integers(3, SIZE, 2);
    let job = harness.prepare(&product(F32, F32, SIZE)?, &[matrix(&b, F32)?, matrix(&b, F32)?])?;
    let instance = harness.backend.instantiate(&job.program, &job.bindings)?;
    (4..7).map(|seed| integers(seed, SIZE, 2)).try_for_each(|a| {
        harness.write(&job.bindings.inputs[0], matrix(&a, F32)?.bytes())?;
        harness.finish(Work::Replay { instance: &instance, times: 1, status: None })?;
        expect(&harness.result(&job)?, reference(&a, &b))
    })
}
