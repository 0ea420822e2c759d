//! Converts the replies to commands.

use std::time::Duration;

use telegpu_graph::{HostTensor, Result, TensorSpec};

use super::required;
use super::tensor::dtype;
use crate::command::{Reply, RunReport};
use crate::v1::{self, execute_response::Outcome};

impl Reply {
    pub fn encode(self) -> Option<Outcome> {
        let nanoseconds = |run: &RunReport| run.device_time.as_nanos() as u64;
        Some(match self {
            Reply::Done => return None,
            Reply::Edited(edited) => Outcome::EditGraph(edited.into()),
            Reply::Inspection(inspection) => Outcome::InspectGraph((*inspection).into()),
            Reply::Tensor(tensor) => {
                Outcome::ReadTensor(v1::ReadTensorResponse { tensor: Some((&tensor).into()) })
            }
            Reply::Spec(spec) => Outcome::DescribeTensor(v1::DescribeTensorResponse {
                dtype: v1::DataType::from(spec.dtype()).into(),
                shape: spec.shape().to_vec(),
                size_bytes: spec.bytes(),
            }),
            Reply::Gemm { result, run } => Outcome::Gemm(v1::GemmResponse {
                result: result.as_ref().map(Into::into),
                device_time_ns: nanoseconds(&run),
                device: run.device,
            }),
            Reply::Launch { outputs, run } => Outcome::LaunchGraph(v1::LaunchGraphResponse {
                outputs: outputs.into_iter().map(|(name, tensor)| (name, (&tensor).into())).collect(),
                device_time_ns: nanoseconds(&run),
                device: run.device,
            }),
        })
    }

    pub fn decode(outcome: Option<Outcome>) -> Result<Self> {
        let run = |device, nanoseconds| RunReport::new(device, Duration::from_nanos(nanoseconds));
        Ok(match outcome {
            None => Reply::Done,
            Some(Outcome::EditGraph(response)) => Reply::Edited(response.into()),
            Some(Outcome::InspectGraph(response)) => Reply::Inspection(Box::new(response.try_into()?)),
            Some(Outcome::Error(error)) => return Err(error.into()),
            Some(Outcome::ReadTensor(response)) => {
                Reply::Tensor(required(response.tensor, "the tensor")?.try_into()?)
            }
            Some(Outcome::DescribeTensor(response)) => {
                Reply::Spec(TensorSpec::new(dtype(response.dtype)?, response.shape)?)
            }
            Some(Outcome::Gemm(response)) => Reply::Gemm {
                result: response.result.map(HostTensor::try_from).transpose()?,
                run: run(response.device, response.device_time_ns),
            },
            Some(Outcome::LaunchGraph(response)) => Reply::Launch {
                outputs: response
                    .outputs
                    .into_iter()
                    .map(|(name, tensor)| Ok((name, tensor.try_into()?)))
                    .collect::<Result<_>>()?,
                run: run(response.device, response.device_time_ns),
            },
        })
    }
}
