//! The small steps that many rules take.

use telegpu_graph::{DType, HostTensor, NodeDef, Quoted, Result, check_rank, refuse};

use crate::import::draft::{Draft, step};

/// Returns the node as a step, with all the attributes that it still has.
pub fn same(node: &mut NodeDef) -> NodeDef {
    step(&node.op, &node.inputs).with_attributes(std::mem::take(&mut node.attributes))
}

pub fn given(node: &NodeDef, position: usize) -> Option<&String> {
    node.inputs.get(position).filter(|name| !name.is_empty())
}

impl Draft {
    pub fn rank(&self, name: &str) -> Result<usize> {
        self.facts(name)?;
        match self.shape(name) {
            Some(shape) => check_rank(shape.len()).map(|()| shape.len()),
            None => {
                refuse!(Unsupported, "{} must be of a known rank; export it with fixed axes", Quoted(name))
            }
        }
    }

    pub fn extent(&mut self, x: &str, axis: usize) -> Result<String> {
        self.step(step("Shape", [x]).with("start", axis as i64).with("end", axis as i64 + 1))
    }

    pub fn dtype(&self, name: &str) -> Result<DType> {
        Ok(self.facts(name)?.dtype)
    }

    pub fn cast(&mut self, x: &String, dtype: DType) -> Result<String> {
        self.step(step("Cast", [x]).with("to", dtype))
    }

    /// Casts a value to f32, or to f64 if f32 would lose anything.
    pub fn widened(&mut self, x: &String) -> Result<String> {
        let dtype = self.dtype(x)?;
        self.cast(x, if dtype.is_half() || dtype == DType::F32 { DType::F32 } else { DType::F64 })
    }

    pub fn scalar_like(&mut self, value: f64, other: &str) -> Result<String> {
        self.literal(HostTensor::new([], [value])?.cast(self.dtype(other)?)?)
    }

    pub fn integer(&mut self, value: i64) -> Result<String> {
        self.literal(HostTensor::new([], [value])?)
    }

    pub fn list(&mut self, values: &[i64]) -> Result<String> {
        self.literal(HostTensor::new([values.len() as u64], values)?)
    }

    /// Applies a function of two operands, of which the second is a number.
    pub fn apply_with(&mut self, op: &str, x: &String, number: f64) -> Result<String> {
        let number = self.scalar_like(number, x)?;
        self.apply(op, [x, &number])
    }

    /// Puts a number in the place of the elements for which the condition holds.
    pub fn replaced(&mut self, x: &String, condition: &String, number: f64) -> Result<String> {
        let number = self.scalar_like(number, x)?;
        self.apply("Where", [condition, &number, x])
    }

    pub fn reshape(&mut self, x: &String, shape: &[i64]) -> Result<String> {
        self.step(step("Reshape", [x]).with("shape", shape.to_vec()))
    }

    /// Returns the step that fills a tensor of the shape of `x`.
    pub fn filled_like(&mut self, x: &String, number: f64, dtype: DType) -> Result<NodeDef> {
        Ok(step("ConstantOfShape", [self.apply("Shape", [x])?])
            .with("value", HostTensor::new([], [number])?.cast(dtype)?))
    }

    /// Counts along an axis.
    pub fn counting(&mut self, x: &str, axis: usize) -> Result<String> {
        let [start, end, delta] = [self.integer(0)?, self.extent(x, axis)?, self.integer(1)?];
        self.apply("Range", [&start, &end, &delta])
    }

    pub fn reads_output(&self, node: &NodeDef, position: usize) -> bool {
        node.outputs.get(position).is_some_and(|name| self.is_used(name))
    }

    /// Makes one of a node's later outputs, if the model reads it, and takes it off the node.
    pub fn further(
        &mut self,
        node: &mut NodeDef,
        position: usize,
        last: impl FnOnce(&mut Self) -> Result<NodeDef>,
    ) -> Result<()> {
        if self.reads_output(node, position) {
            let last = last(self)?;
            self.push(last.named(std::mem::take(&mut node.outputs[position])))?;
        }
        Ok(())
    }
}
