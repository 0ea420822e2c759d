//! A plan's steps, each with the library call or kernel that runs it.

use telegpu_compute::plan::{MapStep, Plan, Step};
use telegpu_compute::{Bindings, Compiled};
use telegpu_graph::Result;

use crate::driver::{Device, DeviceBuffer, Stream};
use crate::map::MapKernels;
use crate::matmul::{Blas, Matmul};

pub struct Program(Vec<Launch>);

enum Launch {
    Gemm(Matmul),
    Map(MapStep),
}

/// Everything that can run a step.
pub struct Toolbox {
    blas: Blas,
    map: MapKernels,
}

impl Toolbox {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self { blas: Blas::new(device)?, map: MapKernels::load(device)? })
    }

    pub fn compile(&self, plan: Plan) -> Result<Compiled<Program>> {
        // The steps run one after another, so they can share a workspace.
        let mut workspace_bytes = 0;
        let launches = plan.steps.into_iter().map(|step| match step {
            Step::Gemm(step) => {
                let matmul = self.blas.prepare(step)?;
                workspace_bytes = matmul.workspace_bytes().max(workspace_bytes);
                Ok(Launch::Gemm(matmul))
            }
            Step::Map(step) => Ok(Launch::Map(step)),
        });
        Ok(Compiled { program: Program(launches.collect::<Result<_>>()?), workspace_bytes })
    }

    pub fn launch(
        &self,
        stream: &Stream,
        program: &Program,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<()> {
        program.0.iter().try_for_each(|launch| match launch {
            Launch::Gemm(matmul) => self.blas.launch(stream, matmul, bindings),
            Launch::Map(step) => self.map.launch(stream, step, bindings),
        })
    }
}
