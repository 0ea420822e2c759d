//! The vocabulary in which decompositions are written.

use telegpu_graph::ops::{Combination, Elementwise};
use telegpu_graph::{
    DType, Error, HostTensor, Result, Scalar, TensorSpec, ValueId, broadcast, broadcast_strides,
    dense_strides,
};

use crate::ir::dataflow::{Dataflow, Node, Primitive, Tensor};
use crate::ir::{Affine, Check, Reducer};

/// Adds nodes to a dataflow, on behalf of one of the graph's nodes at a time.
pub struct Builder {
    pub flow: Dataflow,
    pub origin: ValueId,
    /// Whether what depends only on constants may be computed ahead of the launches.
    pub finds_constants: bool,
}

impl Builder {
    pub fn spec(&self, tensor: Tensor) -> &TensorSpec {
        &self.flow.nodes[tensor].spec
    }

    pub fn shape(&self, tensor: Tensor) -> Vec<u64> {
        self.spec(tensor).shape().to_vec()
    }

    pub fn dtype(&self, tensor: Tensor) -> DType {
        self.spec(tensor).dtype()
    }

    pub fn add(&mut self, op: Primitive, operands: &[Tensor], spec: TensorSpec) -> Tensor {
        let operands = operands.to_vec();
        let mut node =
            Node { op, operands, spec, origin: self.origin, is_constant: false, is_boundary: false };
        // Nothing ever reads an empty tensor, so it needs none of its operands.
        if node.spec.elements() == 0 && !node.has_effects() && !matches!(node.op, Primitive::Input) {
            node.op = Primitive::Constant(Scalar::Int(0));
            node.operands.clear();
        }
        node.is_constant = self.finds_constants
            && !node.has_effects()
            && !matches!(node.op, Primitive::Input | Primitive::Scalar(_))
            && node.operands.iter().all(|&operand| self.flow.nodes[operand].is_constant);
        self.flow.nodes.push(node);
        self.flow.nodes.len() - 1
    }

    /// A literal of one element rides in a kernel's arguments, and needs no buffer.
    pub fn literal(&mut self, value: &HostTensor) -> Tensor {
        let op = match value.spec().elements() {
            1 if value.dtype().is_fp8() => Primitive::Constant(Scalar::Int(value.bytes()[0].into())),
            1 => Primitive::Constant(value.at(0)),
            _ => Primitive::Literal(Box::new(value.clone())),
        };
        self.add(op, &[], value.spec().clone())
    }

    pub fn fill(&mut self, number: Scalar, spec: &TensorSpec) -> Result<Tensor> {
        let one = self.literal(&HostTensor::from_scalars(&spec.reshaped([])?, [number])?);
        self.flow.nodes[one].spec = spec.clone();
        Ok(one)
    }

    pub fn float(&mut self, number: f64, dtype: DType) -> Result<Tensor> {
        self.fill(Scalar::Float(number), &TensorSpec::new(dtype, [])?)
    }

    pub fn int(&mut self, number: i64) -> Result<Tensor> {
        self.fill(Scalar::Int(number), &TensorSpec::new(DType::I64, [])?)
    }

    /// Makes an i64 tensor whose elements count up from 0.
    pub fn positions(&mut self, shape: &[u64]) -> Result<Tensor> {
        Ok(self.add(Primitive::Position, &[], TensorSpec::new(DType::I64, shape)?))
    }

    /// Counts up along one axis of a tensor of that rank, with which the result broadcasts.
    pub fn positions_along(&mut self, axis: usize, extent: u64, rank: usize) -> Result<Tensor> {
        self.positions(&[vec![extent], vec![1; rank - axis - 1]].concat())
    }

    /// Gives a tensor's elements further axes of extent 1, so that they lie along `axis` of a tensor of that rank.
    pub fn along(&mut self, tensor: Tensor, axis: usize, rank: usize) -> Result<Tensor> {
        let mut shape = self.shape(tensor);
        shape.resize(rank - axis, 1);
        self.reshape(tensor, &shape)
    }

    pub fn map(&mut self, function: Elementwise, dtype: DType, operands: &[Tensor]) -> Result<Tensor> {
        let stretch = |shape: Vec<u64>, &operand: &Tensor| broadcast(&shape, self.spec(operand).shape());
        let shape = operands.iter().try_fold(Vec::new(), stretch);
        let shape = shape.ok_or_else(|| Error::internal("a decomposition's operands do not broadcast"))?;
        Ok(self.add(Primitive::Map(function), operands, TensorSpec::new(dtype, shape)?))
    }

    pub fn convert(&mut self, tensor: Tensor, dtype: DType) -> Result<Tensor> {
        if self.dtype(tensor) == dtype {
            return Ok(tensor);
        }
        Ok(self.add(Primitive::Convert, &[tensor], TensorSpec::new(dtype, self.shape(tensor))?))
    }

    /// Rounds a 16-bit tensor to its own type, for work whose result would otherwise depend on what was fused.
    pub fn rounded(&mut self, tensor: Tensor) -> Tensor {
        let spec = self.spec(tensor).clone();
        if spec.dtype().is_half() { self.add(Primitive::Convert, &[tensor], spec) } else { tensor }
    }

    /// Gives a tensor memory, for readers that would otherwise compute each of its elements many times.
    pub fn stored(&mut self, tensor: Tensor) -> Tensor {
        let node = &mut self.flow.nodes[tensor];
        node.is_boundary |= !matches!(node.op, Primitive::Reshape);
        tensor
    }

    pub fn reshape(&mut self, tensor: Tensor, shape: &[u64]) -> Result<Tensor> {
        if self.spec(tensor).shape() == shape {
            return Ok(tensor);
        }
        Ok(self.add(Primitive::Reshape, &[tensor], self.spec(tensor).reshaped(shape)?))
    }

    pub fn view(&mut self, tensor: Tensor, shape: &[u64], position: Affine) -> Result<Tensor> {
        let spec = self.spec(tensor).reshaped(shape)?;
        if spec.elements() == self.spec(tensor).elements() && position.is_dense(shape) {
            return self.reshape(tensor, shape);
        }
        Ok(self.add(Primitive::View(position), &[tensor], spec))
    }

    pub fn expand(&mut self, tensor: Tensor, shape: &[u64]) -> Result<Tensor> {
        let strides = broadcast_strides(self.spec(tensor).shape(), shape.len());
        self.view(tensor, shape, Affine::new(0, strides))
    }

    pub fn permute(&mut self, tensor: Tensor, order: &[usize]) -> Result<Tensor> {
        let old_shape = self.shape(tensor);
        let dense = dense_strides(&old_shape);
        let (shape, strides): (Vec<_>, Vec<_>) =
            order.iter().map(|&axis| (old_shape[axis], dense[axis])).unzip();
        self.view(tensor, &shape, Affine::new(0, strides))
    }

    pub fn slice(&mut self, tensor: Tensor, axis: usize, range: std::ops::Range<u64>) -> Result<Tensor> {
        let mut shape = self.shape(tensor);
        let strides = dense_strides(&shape);
        shape[axis] = range.end - range.start;
        self.view(tensor, &shape, Affine::new(range.start as i64 * strides[axis], strides))
    }

    pub fn concat(&mut self, parts: &[Tensor], axis: usize) -> Result<Tensor> {
        let mut shape = self.shape(parts[0]);
        shape[axis] = parts.iter().map(|&part| self.spec(part).shape()[axis]).sum();
        let spec = self.spec(parts[0]).reshaped(shape)?;
        let filled = Vec::from_iter(parts.iter().copied().filter(|&part| self.spec(part).elements() > 0));
        let op = if filled.len() == 1 { Primitive::Reshape } else { Primitive::Concat { axis } };
        Ok(self.add(op, &filled, spec))
    }

    /// Appends zeros along an axis, up to that extent.
    pub fn pad(&mut self, tensor: Tensor, axis: usize, extent: u64) -> Result<Tensor> {
        let mut shape = self.shape(tensor);
        if shape[axis] == extent {
            return Ok(tensor);
        }
        shape[axis] = extent - shape[axis];
        let zeros = self.fill(Scalar::Int(0), &self.spec(tensor).reshaped(shape)?)?;
        self.concat(&[tensor, zeros], axis)
    }

    /// Picks along an axis, which is not empty, without a check of the i64 indices.
    pub fn gather(&mut self, tensor: Tensor, axis: usize, indices: Tensor) -> Result<Tensor> {
        let shape = self.shape(tensor);
        let spec = self
            .spec(tensor)
            .reshaped([&shape[..axis], self.spec(indices).shape(), &shape[axis + 1..]].concat())?;
        Ok(self.add(Primitive::Gather { axis }, &[tensor, indices], spec))
    }

    /// Returns a copy of `base` in which each of the updates has met the row that it names. A row outside is left out.
    pub fn scatter(
        &mut self,
        base: Tensor,
        rows: Tensor,
        updates: Tensor,
        combination: Combination,
    ) -> Tensor {
        self.add(Primitive::Scatter(combination), &[base, rows, updates], self.spec(base).clone())
    }

    /// Moves the second axis, which has the channels, to the end.
    pub fn channels_last(&mut self, tensor: Tensor) -> Result<Tensor> {
        let rank = self.shape(tensor).len();
        self.permute(tensor, &Vec::from_iter([0].into_iter().chain(2..rank).chain([1])))
    }

    /// Moves the channels back from the end. The work that follows will keep them last in memory, as far as it can.
    pub fn channels_first(&mut self, tensor: Tensor) -> Result<Tensor> {
        let shape = self.shape(tensor);
        let last = shape.len() - 1;
        let order = Vec::from_iter([0, last].into_iter().chain(1..last));
        let dense = dense_strides(&shape);
        let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (shape[axis], dense[axis])).unzip();
        let view =
            self.add(Primitive::View(Affine::new(0, strides)), &[tensor], self.spec(tensor).reshaped(shape)?);
        self.flow.images.push(view);
        Ok(view)
    }

    /// The reduced axes stay, with an extent of 1.
    pub fn reduce(
        &mut self,
        reducer: Reducer,
        dtype: DType,
        tensor: Tensor,
        axes: &[usize],
    ) -> Result<Tensor> {
        let mut shape = self.shape(tensor);
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let axes = axes.iter().fold(0, |bits, axis| bits | 1 << axis);
        Ok(self.add(Primitive::Reduce { reducer, axes }, &[tensor], TensorSpec::new(dtype, shape)?))
    }

    /// Fails the launch, in the name of a node, where `condition` holds.
    pub fn fail_if(&mut self, name: &str, check: Check, condition: Tensor, detail: Tensor) {
        let op = Primitive::Fail { check: self.flow.checks.len() };
        self.flow.checks.push((name.to_owned(), check));
        self.add(op, &[condition, detail], self.spec(condition).clone());
    }
}
