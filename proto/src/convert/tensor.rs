//! Converts element types, tensors, handles and operands.

use telegpu_graph::{DType, Error, HostTensor, Reason, Result, TensorSpec, refuse};

use super::required;
use crate::command::{Handle, Operand};
use crate::v1::{self, operand::Source};

impl From<DType> for v1::DataType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::F64,
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::BF16 => Self::Bf16,
            DType::F8E4M3 => Self::F8e4m3,
            DType::F8E5M2 => Self::F8e5m2,
            DType::I8 => Self::I8,
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::Bool => Self::Bool,
            DType::I16 => Self::I16,
            DType::U8 => Self::U8,
            DType::U16 => Self::U16,
            DType::U32 => Self::U32,
            DType::U64 => Self::U64,
            _ => Self::Unspecified,
        }
    }
}

pub fn dtype(number: i32) -> Result<DType> {
    match DType::ALL.into_iter().find(|&dtype| i32::from(v1::DataType::from(dtype)) == number) {
        Some(dtype) => Ok(dtype),
        None => refuse!(
            InvalidTensor,
            "dtype is {number}, which names no type; use a value of DataType other than 0"
        ),
    }
}

impl v1::ModelTensor {
    /// Returns the tensor's type. That fails for an output whose type is only known once there are inputs.
    pub fn element_type(&self) -> Result<DType> {
        dtype(self.dtype)
    }
}

impl v1::ModelInfo {
    /// Returns the precision that the model's `model.toml` asks for.
    pub fn precision_type(&self) -> Option<DType> {
        dtype(self.precision).ok()
    }
}

pub fn handle(number: u64) -> Result<Handle> {
    Handle::new(number)
        .ok_or_else(|| Reason::InvalidRequest.error("the handle is 0 or missing; pick any other number"))
}

impl From<&HostTensor> for v1::Tensor {
    fn from(tensor: &HostTensor) -> Self {
        Self {
            dtype: v1::DataType::from(tensor.dtype()).into(),
            shape: tensor.shape().to_vec(),
            data: tensor.bytes().clone(),
        }
    }
}

impl TryFrom<v1::Tensor> for HostTensor {
    type Error = Error;

    fn try_from(tensor: v1::Tensor) -> Result<Self> {
        HostTensor::from_bytes(TensorSpec::new(dtype(tensor.dtype)?, tensor.shape)?, tensor.data)
    }
}

impl From<Operand> for v1::Operand {
    fn from(operand: Operand) -> Self {
        let source = match operand {
            Operand::Inline(tensor) => Source::InlineTensor((&tensor).into()),
            Operand::Resident(handle) => Source::Handle(handle.get()),
        };
        Self { source: Some(source) }
    }
}

impl TryFrom<v1::Operand> for Operand {
    type Error = Error;

    fn try_from(operand: v1::Operand) -> Result<Self> {
        match required(operand.source, "the tensor or handle")? {
            Source::InlineTensor(tensor) => tensor.try_into().map(Operand::Inline),
            Source::Handle(number) => handle(number).map(Operand::Resident),
        }
    }
}
