//! Builds a graph of cuDNN's operations.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self, *};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{self, *};
use cudarc::cudnn::sys::{cudnnConvolutionMode_t, cudnnNanPropagation_t, cudnnReduceTensorOp_t};
use telegpu_graph::ops::{Direction, Slide};
use telegpu_graph::{DType, Result, dense_strides};

use super::descriptor::{Descriptor, Handle};

/// Every address that a launch binds must be a multiple of this.
pub const ALIGNMENT: i64 = 16;
/// The ids of the tensors that a launch binds must be below this.
const FIRST_VIRTUAL_ID: i64 = 100;

pub struct Tensor {
    descriptor: Descriptor,
    extents: Vec<u64>,
    strides: Vec<i64>,
}

#[derive(Default)]
pub struct Operations(Vec<Descriptor>);

pub fn float_type(dtype: DType) -> cudnnDataType_t {
    match dtype {
        DType::F16 => CUDNN_DATA_HALF,
        DType::BF16 => CUDNN_DATA_BFLOAT16,
        _ => CUDNN_DATA_FLOAT,
    }
}

impl Tensor {
    /// Describes a tensor in the device's memory, whose address a launch binds to the id.
    pub fn stored(id: i64, dtype: cudnnDataType_t, extents: &[u64], strides: &[i64]) -> Result<Self> {
        Self::new(id, dtype, extents, strides, None)
    }

    /// Describes an f32 on the host, whose address a launch binds to the id.
    pub fn number(id: i64) -> Result<Self> {
        Self::new(id, CUDNN_DATA_FLOAT, &[1; 4], &[1; 4], Some(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
    }

    fn new(
        id: i64,
        dtype: cudnnDataType_t,
        extents: &[u64],
        strides: &[i64],
        flag: Option<Name>,
    ) -> Result<Self> {
        let mut descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &id)?
            .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &dtype)?
            .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &ALIGNMENT)?
            .with_all::<i64>(CUDNN_ATTR_TENSOR_DIMENSIONS, bytemuck::cast_slice(extents))?
            .with_all(CUDNN_ATTR_TENSOR_STRIDES, strides)?;
        if let Some(flag) = flag {
            descriptor = descriptor.with(flag, &true)?;
        }
        Ok(Self { descriptor: descriptor.finished()?, extents: extents.to_vec(), strides: strides.to_vec() })
    }
}

impl Operations {
    /// Describes the dense result of the next operation, for which no memory is needed.
    pub fn result(&self, dtype: cudnnDataType_t, extents: &[u64]) -> Result<Tensor> {
        self.laid_out(dtype, extents, &dense_strides(extents))
    }

    /// Describes such a result with another tensor's extents and strides.
    pub fn result_like(&self, dtype: cudnnDataType_t, model: &Tensor) -> Result<Tensor> {
        self.laid_out(dtype, &model.extents, &model.strides)
    }

    fn laid_out(&self, dtype: cudnnDataType_t, extents: &[u64], strides: &[i64]) -> Result<Tensor> {
        let id = FIRST_VIRTUAL_ID + self.0.len() as i64;
        Tensor::new(id, dtype, extents, strides, Some(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
    }

    pub fn convolve(
        &mut self,
        direction: Direction,
        input: &Tensor,
        second: &Tensor,
        slides: &[Slide],
        result: Tensor,
    ) -> Result<Tensor> {
        let along = |number: fn(&Slide) -> i64| Vec::from_iter(slides.iter().map(number));
        let settings = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &CUDNN_DATA_FLOAT)?
            .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION)?
            .with(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &(slides.len() as i64))?
            .with_all(CUDNN_ATTR_CONVOLUTION_DILATIONS, &along(|slide| slide.dilation as i64))?
            .with_all(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &along(|slide| slide.stride as i64))?
            .with_all(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &along(|slide| slide.before))?
            .with_all(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &along(|slide| slide.after))?;
        let (kind, [of_settings, of_input, of_second, of_result, alpha, beta]) = convolution_names(direction);
        let operation = Descriptor::new(kind)?
            .with(of_settings, &settings.finished()?)?
            .with(of_input, &input.descriptor)?
            .with(of_second, &second.descriptor)?
            .with(of_result, &result.descriptor)?
            .with(alpha, &1.0_f32)?
            .with(beta, &0.0_f32)?;
        self.add(operation, result)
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
        self.pointwise(
            self.result_like(dtype, operands[0])?,
            pointwise_settings(function, precision)?,
            operands,
        )
    }

    /// Applies a function in f32. A ReLU lets NaN through.
    pub fn apply_into(
        &mut self,
        result: Tensor,
        function: cudnnPointwiseMode_t,
        operands: &[&Tensor],
    ) -> Result<Tensor> {
        let mut settings = pointwise_settings(function, CUDNN_DATA_FLOAT)?;
        if function == CUDNN_POINTWISE_RELU_FWD {
            settings = settings
                .with(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, &cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN)?;
        }
        self.pointwise(result, settings, operands)
    }

    /// Gives each element of a tensor its position along an axis.
    pub fn positions(&mut self, tensor: &Tensor, axis: i64) -> Result<Tensor> {
        let settings = pointwise_settings(CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_FLOAT)?;
        self.pointwise(
            self.result_like(CUDNN_DATA_INT32, tensor)?,
            settings.with(CUDNN_ATTR_POINTWISE_AXIS, &axis)?,
            &[tensor],
        )
    }

    fn pointwise(&mut self, result: Tensor, settings: Descriptor, operands: &[&Tensor]) -> Result<Tensor> {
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
        let result =
            self.result(CUDNN_DATA_FLOAT, &[&tensor.extents[..tensor.extents.len() - 1], &[1]].concat())?;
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

/// Gives the kind of operation, and its names for the settings, the two operands, the result, alpha and beta.
fn convolution_names(direction: Direction) -> (cudnnBackendDescriptorType_t, [Name; 6]) {
    match direction {
        Direction::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Direction::Transposed => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Direction::OfWeights => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}

fn pointwise_settings(function: cudnnPointwiseMode_t, precision: cudnnDataType_t) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .with(CUDNN_ATTR_POINTWISE_MODE, &function)?
        .with(CUDNN_ATTR_POINTWISE_MATH_PREC, &precision)
}
