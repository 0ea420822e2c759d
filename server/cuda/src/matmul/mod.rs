//! GEMM on cuBLASLt, or on cuBLAS where the server was told to do without.
//!
//! `tiling` cuts a GEMM into calls that avoid the library's `faults`, `staging` makes the copies that those need,
//! and `lt` or `cublas` makes each call. Both libraries are column-major, so each product is computed as
//! `Dᵀ = Bᵀ·Aᵀ`, which moves no data. A `trial` may find a quicker algorithm than cuBLASLt's first choice.

mod call;
mod cublas;
mod faults;
mod lt;
mod staging;
mod tiling;
mod trial;
mod types;

use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_compiler::Buffer;
use telegpu_compiler::ir::{GemmStep, Loop, Matrices, Place};
use telegpu_graph::{DType, Result, refuse};

use call::Call;
pub use faults::{Fault, Faults};
pub use tiling::Api;
use tiling::{ALIGNMENT, Problem, Tile, Tiling, Window};
use types::{scalar_words, sum_dtype};

use crate::codegen::generate;
use crate::driver::Device;
use crate::jit::DiskCache;
use crate::kernels::LaunchContext;
use crate::launch::Launch;
use crate::libraries::{Selection, Version};
use crate::probe::loaded_blas_version;
use crate::target::Target;
use crate::tuning::{Bench, Choices, Records};

pub struct Blas {
    library: Library,
    version: Version,
    pub faults: Faults,
}

enum Library {
    Lt(Choices<lt::Lt>),
    Cublas(Mutex<cublas::Cublas>),
}

/// A GEMM step with its tiles and, once it is solved, its algorithms. Two that are equal run the same kernels.
#[derive(Clone, PartialEq)]
pub struct Matmul {
    tiling: Tiling,
    epilogue: Epilogue,
    /// The copy of C into the output, for a library that reads C only from there.
    copy_of_c: Vec<Launch>,
    /// The launches before and after each tile's call. There are none at all if nothing is staged.
    staging: Vec<[Vec<Launch>; 2]>,
    /// The staged tiles come first in the workspace, and the library's share follows.
    staged_bytes: u64,
    library_bytes: u64,
    /// cuBLASLt's choice for each distinct problem among the tiles.
    solutions: Vec<Arc<lt::Solution>>,
}

/// Where the bias is added and the activation is applied.
#[derive(Clone, PartialEq)]
enum Epilogue {
    /// The library's call applies them, if the step has either.
    Library(lt::Epilogue),
    /// A loop applies them to the whole output, after the last call.
    InPlace(Vec<Launch>),
    /// The loop that writes each staged tile to the output applies them.
    Staging,
}

impl Blas {
    pub fn new(device: &Device, selection: &Selection) -> Result<Self> {
        selection.load_blas()?;
        let version = loaded_blas_version(selection);
        let faults = Faults::of(&version, device.card.sm()?);
        let library = if selection.skips_cublaslt {
            Library::Cublas(Mutex::new(cublas::Cublas::new(device)?))
        } else {
            Library::Lt(Choices::new(lt::Lt::new(device, &faults)?))
        };
        Ok(Self { library, version, faults })
    }

    pub fn enable_tuning(&mut self, device: &Device, on_disk: Option<Arc<DiskCache>>) -> Result<()> {
        if let Library::Lt(choices) = &mut self.library {
            let setting = format!("cuBLASLt {} {}", self.version, device.card.model()?);
            choices.records = Some(Records { setting, on_disk });
        }
        Ok(())
    }

    /// Only a GEMM that is one call of cuBLASLt is tuned.
    fn tunable<'a>(&self, matmul: &'a Matmul) -> Option<(&Choices<lt::Lt>, &'a lt::Solution)> {
        let (Library::Lt(choices), [solution]) = (&self.library, &matmul.solutions[..]) else { return None };
        matmul.tiling.tiles().nth(1).is_none().then_some((choices, solution))
    }

    pub fn has_untried_algorithms(&self, matmul: &Matmul) -> bool {
        self.tunable(matmul).is_some_and(|(choices, own)| choices.has_untried(&(own.problem, own.epilogue)))
    }

    pub fn try_an_algorithm(&self, step: &GemmStep, matmul: &Matmul, bench: &Bench) -> Result<()> {
        let Some((choices, own)) = self.tunable(matmul) else { return Ok(()) };
        choices.try_next(&(own.problem, own.epilogue), |candidate, best| {
            trial::is_quicker(bench, &choices.library, step, [candidate, best])
        })
    }

    /// Returns the GEMM with the best algorithm that is known, unless it has that already.
    pub fn retuned(&self, matmul: &Matmul) -> Option<Matmul> {
        let (choices, own) = self.tunable(matmul)?;
        let best = choices.best(&(own.problem, own.epilogue)).ok().filter(|best| **best != *own)?;
        let library_bytes = best.workspace_bytes().next_multiple_of(ALIGNMENT);
        Some(Matmul { solutions: vec![best], library_bytes, ..matmul.clone() })
    }

    pub fn api(&self) -> Api {
        if matches!(self.library, Library::Lt(_)) { Api::Lt } else { Api::Cublas }
    }

    /// Asks the library how to make each call. The device's context must be current.
    pub fn solve(&self, step: &GemmStep, matmul: &mut Matmul, target: &Target) -> Result<()> {
        let mut problems = Vec::new();
        for problem in matmul.tiling.tiles().map(|tile| tile.problem()) {
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
        let library_bytes = match &self.library {
            Library::Lt(choices) => {
                matmul.choose_algorithms(choices, step, &problems, target)?;
                matmul.solutions.iter().map(|solution| solution.workspace_bytes()).max()
            }
            Library::Cublas(_) => {
                problems.iter().map(|problem| cublas::workspace_bytes(problem, &self.faults)).max()
            }
        };
        matmul.library_bytes = library_bytes.unwrap_or(0).next_multiple_of(ALIGNMENT);
        Ok(())
    }

    pub fn launch(&self, context: LaunchContext, step: &GemmStep, matmul: &Matmul) -> Result<()> {
        context.launch(&matmul.copy_of_c)?;
        for (number, tile) in matmul.tiling.tiles().enumerate() {
            let [before, after] =
                matmul.staging.get(number).map_or([&[][..]; 2], |[before, after]| [before, after]);
            context.launch(before)?;
            self.call(context, step, matmul, &tile)?;
            context.launch(after)?;
        }
        match &matmul.epilogue {
            Epilogue::InPlace(launches) => context.launch(launches),
            Epilogue::Library(_) | Epilogue::Staging => Ok(()),
        }
    }

    fn call(&self, context: LaunchContext, step: &GemmStep, matmul: &Matmul, tile: &Tile) -> Result<()> {
        let address = |place, window: &Window, staging_offset: u64| match window.staged {
            Some(_) => context.workspace + staging_offset,
            None => context.bindings.buffer(place).address() + window.offset_bytes(),
        };
        let [sums_offset, a_offset, b_offset, _] = tile.staging_offsets();
        let beta = match step.c {
            _ if tile.output.staged.is_some() => f64::from(!tile.starts_sum),
            Some(_) => context.bindings.scalars[step.beta],
            None => 0.0,
        };
        let c = step.c.filter(|_| matmul.copy_of_c.is_empty()).unwrap_or(step.output);
        let bias = step.bias.filter(|_| matches!(matmul.epilogue, Epilogue::Library(_)));
        let call = Call {
            problem: tile.problem(),
            a: address(step.a.place, &tile.a, a_offset),
            b: address(step.b.place, &tile.b, b_offset),
            c: address(c, &tile.output, sums_offset),
            output: address(step.output, &tile.output, sums_offset),
            bias: bias.map(|bias| context.bindings.buffer(bias).address()),
            scalars: scalar_words(step.dtype, context.bindings.scalars[step.alpha], beta),
            workspace: context.workspace + matmul.staged_bytes,
        };
        match &self.library {
            Library::Lt(choices) => {
                match matmul.solutions.iter().find(|solution| solution.problem == call.problem) {
                    Some(solution) => choices.library.launch(context.stream, &call, solution),
                    None => refuse!(Internal, "a tile of a GEMM was not prepared"),
                }
            }
            Library::Cublas(library) => library.lock().launch(context.stream, &call, matmul.library_bytes),
        }
    }
}

impl Matmul {
    /// Decides all that needs no answer from the library.
    pub fn outline(step: &GemmStep, target: &Target) -> Result<Self> {
        let Target { api, ref faults, .. } = *target;
        let tiling = Tiling::new(step, api, faults)?;
        let is_bias_faulty = faults.has(Fault::VectorBias) && step.bias.is_some() && step.m.min(step.n) == 1;
        let library_cannot = api == Api::Cublas || !tiling.allows_fused_epilogue() || is_bias_faulty;
        let epilogue = match step.epilogue() {
            _ if tiling.is_output_staged() => Epilogue::Staging,
            Some(epilogue) if library_cannot => Epilogue::InPlace(launches_of([epilogue], target)),
            _ => Epilogue::Library(lt::Epilogue::of(step)),
        };
        let is_c_faulty = faults.has(Fault::BatchWithSeparateC) && step.batch > 1;
        let needs_c_in_output = (api == Api::Cublas || is_c_faulty) && !tiling.is_output_staged();
        let c = step.c.filter(|&c| needs_c_in_output && c != step.output);
        let staged_bytes = tiling.tiles().next().map_or(0, |largest| largest.staging_offsets()[3]);
        let staging = tiling.tiles().take_while(|_| staged_bytes > 0).map(|tile| {
            [
                launches_of(staging::stage(step, &tile), target),
                launches_of(staging::finish(step, &tile), target),
            ]
        });
        Ok(Self {
            tiling,
            epilogue,
            copy_of_c: launches_of(c.map(|c| staging::copy_c_to_output(step, c)), target),
            staging: staging.collect(),
            staged_bytes,
            library_bytes: 0,
            solutions: Vec::new(),
        })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.staged_bytes + self.library_bytes
    }

    pub fn launches_mut(&mut self) -> impl Iterator<Item = &mut Launch> {
        let epilogue =
            if let Epilogue::InPlace(launches) = &mut self.epilogue { Some(launches) } else { None };
        self.staging.iter_mut().flatten().chain([&mut self.copy_of_c]).chain(epilogue).flatten()
    }

    /// If cuBLASLt has no kernel that includes the epilogue, that becomes a loop of its own.
    fn choose_algorithms(
        &mut self,
        choices: &Choices<lt::Lt>,
        step: &GemmStep,
        problems: &[Problem],
        target: &Target,
    ) -> Result<()> {
        let solve_all = |epilogue| -> Result<Vec<_>> {
            problems.iter().map(|&problem| choices.best(&(problem, epilogue))).collect()
        };
        if let (Epilogue::Library(fused), Some(unfused)) = (&self.epilogue, step.epilogue()) {
            if let Ok(solutions) = solve_all(*fused) {
                self.solutions = solutions;
                return Ok(());
            }
            self.epilogue = Epilogue::InPlace(launches_of([unfused], target));
        }
        self.solutions = solve_all(lt::Epilogue::NONE)?;
        Ok(())
    }
}

/// A GEMM's loops have no lines, so they need no workspace of their own.
fn launches_of(loops: impl IntoIterator<Item = Loop>, target: &Target) -> Vec<Launch> {
    generate(&Vec::from_iter(loops), target.multiprocessors).launches
}

/// A batch of plain products of inputs 0 and 1 into output 0. The extents are the batch, m, n and k.
pub fn dense_step(dtype: DType, [batch, m, n, k]: [u64; 4]) -> GemmStep {
    let is_narrow = dtype.size() == 1;
    GemmStep {
        a: Matrices::dense(Place::Input(0), dtype, [m, k], false),
        b: Matrices::dense(Place::Input(1), dtype, [k, n], is_narrow),
        dtype: if is_narrow { sum_dtype(dtype) } else { dtype },
        tf32: false,
        m,
        n,
        k,
        batch,
        alpha: 0,
        beta: 1,
        c: None,
        bias: None,
        activation: None,
        output: Place::Output(0),
    }
}
