//! Builds a graph of cuDNN's operations, on tensors with four axes.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnDataType_t::{self, *};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self, *};
use cudarc::cudnn::sys::cudnnReduceTensorOp_t;
use telegpu_graph::{Result, dense_strides};

use super::descriptor::{Descriptor, Handle};

/// Every address that a launch binds must be a multiple of this.
pub const ALIGNMENT: i64 = 16;
/// The ids of the tensors that a launch binds must be below this.
const FIRST_VIRTUAL_ID: i64 = 100;

pub struct Tensor {
    descriptor: Descriptor,
    extents: [u64; 4],
}

#[derive(Default)]
pub struct Operations(Vec<Descriptor>);

impl Tensor {
    /// Describes a tensor in the device's memory, whose address a launch binds to the id.
    pub fn stored(id: i64, dtype: cudnnDataType_t, extents: [u64; 4], strides: &[i64]) -> Result<Self> {
        Self::of(describe(id, dtype, extents, strides)?, extents)
    }

    /// Describes an f32 on the host, whose address a launch binds to the id.
    pub fn number(id: i64) -> Result<Self> {
        let described = describe(id, CUDNN_DATA_FLOAT, [1; 4], &[1; 4])?;
        Self::of(described.with(CUDNN_ATTR_TENSOR_IS_BY_VALUE, &true)?, [1; 4])
    }

    fn of(descriptor: Descriptor, extents: [u64; 4]) -> Result<Self> {
        Ok(Self { descriptor: descriptor.finished()?, extents })
    }
}

fn describe(id: i64, dtype: cudnnDataType_t, extents: [u64; 4], strides: &[i64]) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
        .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &id)?
        .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &dtype)?
        .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &ALIGNMENT)?
        .with_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &extents.map(|extent| extent as i64))?
        .with_all(CUDNN_ATTR_TENSOR_STRIDES, strides)
}

impl Operations {
    /// Describes the result of the next operation, for which no memory is needed.
    pub fn result(&self, dtype: cudnnDataType_t, extents: [u64; 4]) -> Result<Tensor> {
        let described =
            describe(FIRST_VIRTUAL_ID + self.0.len() as i64, dtype, extents, &dense_strides(&extents))?;
        Tensor::of(described.with(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &true)?, extents)
    }

    pub fn multiply(&mut self, a: &Tensor, b: &Tensor, result: Tensor) -> Result<Tensor> {
        let settings = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .with(CUDNN_ATTR_MATMUL_COMP_TYPE, &CUDNN_DATA_FLOAT)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_MATMUL_DESC, &settings.finished()?)?
            .with(CUDNN_ATTR_OPERATION_MATMUL_ADESC, &a.descriptor)?
            .with(CUDNN_ATTR_OPERATION_MATMUL_BDESC, &b.descriptor)?
            .with(CUDNN_ATTR_OPERATION_MATMUL_CDESC, &result.descriptor)?;
        self.add(operation, result)
    }

    /// Applies a function whose result is in f32, and is shaped like its first operand.
    pub fn apply(&mut self, function: cudnnPointwiseMode_t, operands: &[&Tensor]) -> Result<Tensor> {
        self.apply_as(CUDNN_DATA_FLOAT, function, operands)
    }

    pub fn apply_as(
        &mut self,
        dtype: cudnnDataType_t,
        function: cudnnPointwiseMode_t,
        operands: &[&Tensor],
    ) -> Result<Tensor> {
        let precision = if dtype == CUDNN_DATA_BOOLEAN { dtype } else { CUDNN_DATA_FLOAT };
        self.pointwise(dtype, pointwise_settings(function, precision)?, operands)
    }

    /// Gives each element of a tensor its position along an axis.
    pub fn positions(&mut self, tensor: &Tensor, axis: i64) -> Result<Tensor> {
        let settings = pointwise_settings(CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_FLOAT)?;
        self.pointwise(CUDNN_DATA_INT32, settings.with(CUDNN_ATTR_POINTWISE_AXIS, &axis)?, &[tensor])
    }

    fn pointwise(
        &mut self,
        dtype: cudnnDataType_t,
        settings: Descriptor,
        operands: &[&Tensor],
    ) -> Result<Tensor> {
        let result = self.result(dtype, operands[0].extents)?;
        let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &settings.finished()?)?
            .with(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &result.descriptor)?;
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        for (name, operand) in names.into_iter().zip(operands) {
            operation = operation.with(name, &operand.descriptor)?;
        }
        self.add(operation, result)
    }

    /// Reduces the last axis.
    pub fn reduce(&mut self, reducer: cudnnReduceTensorOp_t, tensor: &Tensor) -> Result<Tensor> {
        let [batch, heads, rows, _] = tensor.extents;
        let result = self.result(CUDNN_DATA_FLOAT, [batch, heads, rows, 1])?;
        let settings = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_REDUCTION_OPERATOR, &reducer)?
            .with(CUDNN_ATTR_REDUCTION_COMP_TYPE, &CUDNN_DATA_FLOAT)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_REDUCTION_DESC, &settings.finished()?)?
            .with(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &tensor.descriptor)?
            .with(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &result.descriptor)?;
        self.add(operation, result)
    }

    fn add(&mut self, operation: Descriptor, result: Tensor) -> Result<Tensor> {
        self.0.push(operation.finished()?);
        Ok(result)
    }

    pub fn graph(&self, handle: &Handle) -> Result<Descriptor> {
        Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)?
            .with_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, &self.0)?
            .finished()
    }
}

fn pointwise_settings(function: cudnnPointwiseMode_t, precision: cudnnDataType_t) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .with(CUDNN_ATTR_POINTWISE_MODE, &function)?
        .with(CUDNN_ATTR_POINTWISE_MATH_PREC, &precision)
}
