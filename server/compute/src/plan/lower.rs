//! Turns nodes into steps, giving each intermediate value a scratch buffer of its own.

use std::collections::HashMap;

use telegpu_graph::limits::MAX_GEMM_EXTENT;
use telegpu_graph::ops::{Gemm, Op};
use telegpu_graph::{Graph, Result, TensorSpec};

use super::{Function, GemmStep, MapStep, Place, Plan, Step};

#[derive(Clone, Copy)]
struct Value<'a> {
    place: Place,
    spec: &'a TensorSpec,
}

pub fn lower(graph: &Graph, specs: &[TensorSpec], is_live: &[bool], aliased: &[bool]) -> Result<Plan> {
    let mut plan = Plan::default();
    // An aliased output is built in scratch, since later steps may still read the input's old value.
    let outputs = graph.outputs().iter().copied().enumerate();
    let written_directly: HashMap<_, _> =
        outputs.clone().filter(|&(index, _)| !aliased[index]).map(|(index, value)| (value, index)).collect();
    let mut places: HashMap<_, _> =
        (0..graph.inputs().len()).map(|input| (input, Place::Input(input))).collect();

    for (value, node) in graph.results().filter(|&(value, _)| is_live[value]) {
        let place = written_directly
            .get(&value)
            .map_or_else(|| plan.scratch(&specs[value]), |&index| Place::Output(index));
        let inputs: Vec<_> =
            node.inputs.iter().map(|&input| Value { place: places[&input], spec: &specs[input] }).collect();
        let output = Value { place, spec: &specs[value] };
        match &node.op {
            Op::Gemm(gemm) => plan.gemm(gemm, &inputs, output)?,
            Op::Elementwise(function) => plan.map(Function::Apply(*function), &inputs, output),
        }
        places.insert(value, place);
    }

    // Inputs that are passed through are saved before any output can overwrite them.
    let mut copies = Vec::new();
    for (index, value) in outputs.filter(|&(index, value)| places[&value] != Place::Output(index)) {
        let mut source = Value { place: places[&value], spec: &specs[value] };
        if matches!(source.place, Place::Input(_)) && aliased.contains(&true) {
            source.place = plan.copy_to_scratch(source, source.spec);
        }
        copies.push((source, Place::Output(index)));
    }
    for (source, place) in copies {
        plan.map(Function::Copy, &[source], Value { place, ..source });
    }
    plan.outputs = graph.outputs().iter().map(|&value| specs[value].clone()).collect();
    Ok(plan)
}

impl Plan {
    fn scratch(&mut self, spec: &TensorSpec) -> Place {
        self.scratch_bytes.push(spec.bytes());
        Place::Scratch(self.scratch_bytes.len() - 1)
    }

    fn copy_to_scratch(&mut self, source: Value, spec: &TensorSpec) -> Place {
        let place = self.scratch(spec);
        self.map(Function::Copy, &[source], Value { place, spec });
        place
    }

    fn map(&mut self, function: Function, inputs: &[Value], output: Value) {
        if output.spec.elements() > 0 {
            let inputs: Vec<_> = inputs.iter().map(|input| (input.place, input.spec.shape())).collect();
            self.steps.push(Step::Map(MapStep::new(
                output.spec.dtype(),
                function,
                &inputs,
                output.spec.shape(),
                output.place,
            )));
        }
    }

    fn gemm(&mut self, gemm: &Gemm, inputs: &[Value], output: Value) -> Result<()> {
        let shape = gemm.shape(&inputs.iter().map(|input| input.spec).collect::<Vec<_>>())?;
        let (alpha, beta) = (self.scalars.len(), self.scalars.len() + 1);
        self.scalars.extend([gemm.alpha, gemm.beta]);

        // BLAS's rules: a zero beta leaves C unread, and a zero alpha leaves A and B unread.
        let c = inputs.get(2).copied().filter(|_| gemm.beta != 0.0);
        if shape.k == 0 || gemm.alpha == 0.0 || output.spec.elements() == 0 {
            self.map(c.map_or(Function::Zero, |_| Function::Scale(beta)), c.as_slice(), output);
            return Ok(());
        }

        let (a, stride_a) = self.strided_batch(inputs[0], &shape.batch, shape.m * shape.k)?;
        let (b, stride_b) = self.strided_batch(inputs[1], &shape.batch, shape.k * shape.n)?;
        let c = c.map(|c| {
            if c.spec.elements() == output.spec.elements() {
                return (c.place, beta);
            }
            self.map(Function::Copy, &[c], output);
            (output.place, beta)
        });
        let (mut m, mut batch) = (shape.m, shape.batch.iter().product());
        if stride_b == 0 && !gemm.trans_a && m * batch <= MAX_GEMM_EXTENT {
            // With one B for all, the batch is just more rows of A.
            (m, batch) = (m * batch, 1);
        }
        self.steps.push(Step::Gemm(GemmStep {
            dtype: output.spec.dtype(),
            m,
            n: shape.n,
            k: shape.k,
            batch,
            trans_a: gemm.trans_a,
            trans_b: gemm.trans_b,
            stride_a: if batch == 1 { 0 } else { stride_a },
            stride_b,
            alpha,
            a,
            b,
            c,
            output: output.place,
        }));
        Ok(())
    }

    /// An operand that one stride walks through. One that broadcasts only some batch axes is expanded.
    fn strided_batch(&mut self, operand: Value, batch: &[u64], matrix_elements: u64) -> Result<(Place, u64)> {
        let matrices = operand.spec.elements() / matrix_elements;
        if matrices == 1 {
            return Ok((operand.place, 0));
        }
        if matrices == batch.iter().product::<u64>() {
            return Ok((operand.place, matrix_elements));
        }
        let shape = operand.spec.shape();
        let expanded = TensorSpec::new(operand.spec.dtype(), [batch, &shape[shape.len() - 2..]].concat())?;
        Ok((self.copy_to_scratch(operand, &expanded), matrix_elements))
    }
}
