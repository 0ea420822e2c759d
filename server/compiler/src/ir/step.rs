//! What a back end is asked to run, and what each step reads and writes.

use telegpu_graph::HostTensor;
use telegpu_graph::ops::Cost;

use super::calls::bytes_of;
use super::{
    AttentionStep, ConvolutionStep, GemmStep, KernelStep, Loop, Op, Place, ScalarId, ScatterStep,
    SuppressionStep,
};

/// No step is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The loops are independent of each other, so one kernel may run them all.
    Loops(Vec<Loop>),
    Gemm(Box<GemmStep>),
    /// A plan has this only where its back end says that it has a kernel for it.
    Attention(Box<AttentionStep>),
    /// The same holds for this.
    Convolution(Box<ConvolutionStep>),
    Scatter(Box<ScatterStep>),
    Suppression(Box<SuppressionStep>),
    /// A literal is written only in a plan's setup.
    Literal(Box<HostTensor>, Place),
    Kernel(Box<KernelStep>),
}

/// This is one walk for shared and for mutable places, which tells `visit` whether each is written.
macro_rules! walk {
    ($step:expr, $visit:ident, $($borrow:tt)+) => {
        match $step {
            Step::Loops(loops) => {
                for Loop { values, stores, .. } in loops {
                    for value in values {
                        if let Op::Load(load) = $($borrow)+ value.op {
                            $visit($($borrow)+ load.access.place, false);
                        }
                    }
                    for store in stores {
                        $visit($($borrow)+ store.access.place, true);
                    }
                }
            }
            Step::Gemm(gemm) => {
                let GemmStep { a, b, c, bias, output, .. } = $($borrow)+ **gemm;
                for place in [$($borrow)+ a.place, $($borrow)+ b.place].into_iter().chain(c).chain(bias) {
                    $visit(place, false);
                }
                $visit(output, true);
            }
            Step::Attention(attention) => {
                let AttentionStep { operands, factor, draws, backward, output, .. } = $($borrow)+ **attention;
                for operand in operands.into_iter().chain(backward) {
                    $visit($($borrow)+ operand.place, false);
                }
                for place in factor.into_iter().chain(draws) {
                    $visit(place, false);
                }
                $visit($($borrow)+ output.place, true);
            }
            Step::Convolution(convolution) => {
                let ConvolutionStep { input, weights, residual, bias, output, .. } = $($borrow)+ **convolution;
                for place in [input, weights].into_iter().chain(residual).chain(bias) {
                    $visit(place, false);
                }
                $visit(output, true);
            }
            Step::Scatter(scatter) => {
                let ScatterStep { rows, updates, output, .. } = $($borrow)+ **scatter;
                $visit(rows, false);
                $visit(updates, false);
                $visit(output, true);
            }
            Step::Suppression(suppression) => {
                let SuppressionStep { corners, scores, overlap, output, .. } = $($borrow)+ **suppression;
                for place in [corners, scores, overlap] {
                    $visit(place, false);
                }
                $visit(output, true);
            }
            Step::Literal(_, place) => $visit(place, true),
            Step::Kernel(kernel) => {
                let KernelStep { operands, states, output, .. } = $($borrow)+ **kernel;
                for place in operands {
                    $visit(place, false);
                }
                for place in states.into_iter().chain([output]) {
                    $visit(place, true);
                }
            }
        }
    };
}

impl Step {
    /// Lists every place that the step uses, with whether it writes it.
    pub fn places(&self) -> Vec<(Place, bool)> {
        let mut places = Vec::new();
        let mut visit = |place: &Place, is_written| places.push((*place, is_written));
        walk!(self, visit, &);
        places
    }

    pub(crate) fn change_places(&mut self, mut change: impl FnMut(&mut Place)) {
        let mut visit = |place: &mut Place, _: bool| change(place);
        walk!(self, visit, &mut);
    }

    pub fn loops(&self) -> &[Loop] {
        if let Step::Loops(loops) = self { loops } else { &[] }
    }

    /// Lists the launch's scalars that the step reads.
    pub fn scalars(&self) -> Vec<ScalarId> {
        if let Step::Gemm(gemm) = self {
            return vec![gemm.alpha, gemm.beta];
        }
        let values = self.loops().iter().flat_map(|each| &each.values);
        values.filter_map(|value| if let Op::Scalar(id) = value.op { Some(id) } else { None }).collect()
    }

    pub fn can_fail(&self) -> bool {
        self.loops().iter().any(|each| !each.failures.is_empty())
    }

    /// Estimates the least traffic to and from device memory that the step causes. It is not known for a caller's kernel.
    pub fn bytes_moved(&self) -> Option<f64> {
        match self {
            Step::Loops(loops) => Some(loops.iter().map(bytes_moved_by).sum()),
            Step::Gemm(gemm) => Some(gemm.cost().bytes_moved),
            Step::Attention(attention) => {
                let shape = &attention.shape;
                let element = attention.output.dtype.size();
                Some(
                    [shape.q, shape.k, shape.v, shape.q]
                        .iter()
                        .map(|extents| bytes_of(extents, element))
                        .sum(),
                )
            }
            Step::Convolution(step) => Some(step.shape.cost().bytes_moved),
            Step::Scatter(step) => Some(bytes_of(&[2, step.count, step.width], step.dtype.size())),
            Step::Suppression(step) => {
                Some(bytes_of(&[step.batch, step.classes, step.boxes], size_of::<f32>()))
            }
            Step::Literal(value, _) => Some(value.bytes().len() as f64),
            Step::Kernel(_) => None,
        }
    }

    /// Estimates the step's work. A caller's kernel counts as none.
    pub fn cost(&self) -> Cost {
        let moving = Cost { bytes_moved: self.bytes_moved().unwrap_or(0.0), ..Cost::default() };
        match self {
            Step::Loops(loops) => {
                let flops = loops.iter().map(|code| code.points() as f64 * code.values.len() as f64).sum();
                Cost { flops, ..moving }
            }
            Step::Gemm(gemm) => gemm.cost(),
            Step::Attention(attention) => {
                Cost { dtype: attention.output.dtype, flops: attention.shape.flops(), ..moving }
            }
            Step::Convolution(step) => step.shape.cost(),
            Step::Suppression(step) => Cost::moving(moving.bytes_moved * step.most as f64),
            Step::Scatter(_) | Step::Literal(..) | Step::Kernel(_) => moving,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Step::Loops(_) => "loop",
            Step::Gemm(_) => "gemm",
            Step::Attention(_) => "attention",
            Step::Convolution(_) => "convolution",
            Step::Scatter(_) => "scatter",
            Step::Suppression(_) => "suppression",
            Step::Literal(..) => "literal",
            Step::Kernel(_) => "kernel",
        }
    }
}

/// Several loads of one place, as in a stencil, are taken to share their traffic.
fn bytes_moved_by(code: &Loop) -> f64 {
    let mut read: Vec<(Place, f64)> = Vec::new();
    for load in code.loads() {
        let bytes = code.bytes_of(&load.access, load.row.is_some());
        match read.iter_mut().find(|(place, _)| *place == load.access.place) {
            Some((_, most)) => *most = most.max(bytes),
            None => read.push((load.access.place, bytes)),
        }
    }
    let written = code.stores.iter().map(|store| code.bytes_of(&store.access, false));
    read.iter().map(|(_, bytes)| *bytes).chain(written).sum()
}
