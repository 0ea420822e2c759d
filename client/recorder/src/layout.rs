//! Where a view's elements lie in their storage.

use telegpu_graph::{Dims, Result, TensorSpec, broadcast, dense_strides, refuse};

/// The offset and the strides count elements. An axis of one element has the stride 0, so that equal views compare equal.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub(crate) spec: TensorSpec,
    pub(crate) strides: Vec<i64>,
    pub(crate) offset: u64,
}

impl Layout {
    pub(crate) fn new(spec: TensorSpec, mut strides: Vec<i64>, offset: u64) -> Self {
        let is_empty = spec.elements() == 0;
        for (stride, &extent) in strides.iter_mut().zip(spec.shape()) {
            *stride *= i64::from(extent > 1 && !is_empty);
        }
        Self { spec, strides, offset: if is_empty { 0 } else { offset } }
    }

    pub(crate) fn dense(spec: TensorSpec) -> Self {
        let strides = dense_strides(spec.shape());
        Self::new(spec, strides, 0)
    }

    /// Whether the elements lie in their order, from the storage's first one on.
    pub(crate) fn is_dense(&self) -> bool {
        self.offset == 0 && self.is_contiguous()
    }

    pub fn is_contiguous(&self) -> bool {
        let mut inner = 1;
        let follows_inner = |(&extent, &stride): (&u64, &i64)| {
            let follows = extent == 1 || stride == inner;
            inner *= extent as i64;
            follows
        };
        let is_ordered = self.spec.shape().iter().zip(&self.strides).rev().all(follows_inner);
        self.spec.elements() == 0 || is_ordered
    }

    /// Gives any view of a storage that this layout covers densely.
    pub fn strided(&self, shape: &[u64], strides: Vec<i64>, offset: u64) -> Result<Self> {
        let spec = self.spec.reshaped(shape)?;
        let reaches = shape
            .iter()
            .zip(&strides)
            .map(|(&extent, &stride)| (i128::from(extent) - 1) * i128::from(stride));
        let is_inside = || reaches.sum::<i128>() + i128::from(offset) < self.spec.elements().into();
        let is_valid = strides.len() == shape.len() && strides.iter().all(|&stride| stride >= 0);
        if !is_valid || (spec.elements() > 0 && !is_inside()) {
            refuse!(IndexOutOfRange, "the view of shape {} reaches outside its storage", Dims(shape));
        }
        Ok(Self::new(spec, strides, offset))
    }

    /// Takes `count` elements along an axis, from `start` on.
    pub fn slice(&self, axis: usize, start: u64, count: u64, step: i64) -> Result<Self> {
        let mut shape = self.spec.shape().to_vec();
        let last = i128::from(start) + i128::from(step) * (i128::from(count) - 1);
        let is_inside = |&extent: &u64| start < extent && (0..extent.into()).contains(&last) && step != 0;
        if axis >= shape.len() || (count > 0 && !is_inside(&shape[axis])) {
            refuse!(IndexOutOfRange, "the slice reaches outside axis {axis} of {}", Dims(&shape));
        }
        shape[axis] = count;
        let mut strides = self.strides.clone();
        let offset =
            if count > 0 { self.offset.wrapping_add_signed(start as i64 * strides[axis]) } else { 0 };
        strides[axis] *= if count > 1 { step } else { 0 };
        Ok(Self::new(self.spec.reshaped(shape)?, strides, offset))
    }

    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let rank = self.strides.len();
        if order.len() != rank || !(0..rank).all(|axis| order.contains(&axis)) {
            refuse!(
                ShapeMismatch,
                "the axes {order:?} were given for a tensor of {rank} dimensions; name each once"
            );
        }
        let shape = Vec::from_iter(order.iter().map(|&axis| self.spec.shape()[axis]));
        let strides = order.iter().map(|&axis| self.strides[axis]).collect();
        Ok(Self::new(self.spec.reshaped(shape)?, strides, self.offset))
    }

    pub fn broadcast(&self, shape: &[u64]) -> Result<Self> {
        let own = self.spec.shape();
        if broadcast(own, shape).as_deref() != Some(shape) {
            refuse!(ShapeMismatch, "a tensor of shape {} does not broadcast to {}", Dims(own), Dims(shape));
        }
        let strides = [vec![0; shape.len() - own.len()], self.strides.clone()].concat();
        Ok(Self::new(self.spec.reshaped(shape)?, strides, self.offset))
    }

    /// Gives `None` if no strides can put the elements in that shape, so that they must be copied.
    pub fn reshape(&self, shape: &[u64]) -> Result<Option<Self>> {
        let spec = self.spec.reshaped(shape)?;
        if spec.elements() != self.spec.elements() {
            let own = Dims(self.spec.shape());
            refuse!(
                ShapeMismatch,
                "{own} cannot be reshaped to {}: the count of elements must stay",
                Dims(shape)
            );
        }
        if spec.elements() == 0 {
            return Ok(Some(Self::dense(spec)));
        }
        // From the innermost axis outwards, each new axis takes a factor of a run of evenly spaced elements.
        let mut old = self.spec.shape().iter().zip(&self.strides).rev().filter(|&(&extent, _)| extent > 1);
        let mut strides = vec![0; shape.len()];
        let mut run = 1;
        let mut step = 0;
        for (&extent, stride) in shape.iter().zip(&mut strides).rev() {
            while run % extent != 0 {
                match old.next() {
                    Some((&further, &own)) if run == 1 || own == step * run as i64 => {
                        step = if run == 1 { own } else { step };
                        run *= further;
                    }
                    _ => return Ok(None),
                }
            }
            *stride = step;
            run /= extent;
            step = step.wrapping_mul(extent as i64);
        }
        Ok(Some(Self::new(spec, strides, self.offset)))
    }

    pub(crate) fn repeats_elements(&self) -> bool {
        self.spec.elements() > 0
            && self.spec.shape().iter().zip(&self.strides).any(|(&extent, &stride)| extent > 1 && stride == 0)
    }
}
