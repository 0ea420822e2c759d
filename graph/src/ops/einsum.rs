//! `Einsum`, which sums products over the axes that an equation names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::{DType, Quoted, Result, Scalar, TensorSpec, refuse};

const MOST_OPERANDS: usize = 16;
/// The longest term has a letter for each axis, and an ellipsis.
const MOST_EQUATION_BYTES: usize = 16 * (MOST_OPERANDS + 1);
const ELLIPSIS: u8 = b'.';

/// A letter of the equation. An axis under an ellipsis has a small number instead, which counts from the right.
pub type Label = u8;

/// Each term has its letters, with one dot for an ellipsis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Einsum {
    terms: Vec<Vec<u8>>,
    result: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct Contraction {
    /// The labels of each operand's axes, and of the result's. An axis of extent 1 broadcasts.
    pub operands: Vec<Vec<Label>>,
    pub result: Vec<Label>,
    pub extents: BTreeMap<Label, u64>,
}

fn parse(given: &mut Attributes) -> Result<Einsum> {
    let equation = required(given.text("equation")?, "equation")?;
    let compact = equation.replace(' ', "");
    let term = |text: &str| {
        let is_letters = |part: &str| part.bytes().all(|byte| byte.is_ascii_alphabetic());
        let (before, after) = text.split_once("...").unwrap_or((text, ""));
        (is_letters(before) && is_letters(after)).then(|| text.replace("...", ".").into_bytes())
    };
    let (left, right) =
        compact.split_once("->").map_or((compact.as_str(), None), |(left, right)| (left, Some(right)));
    let count = |letter: &u8| left.bytes().filter(|byte| byte == letter).count();
    let implicit =
        || [ELLIPSIS].into_iter().chain((b'A'..=b'z').filter(|letter| count(letter) == 1)).collect();
    let einsum = || {
        let terms = left.split(',').map(term).collect::<Option<_>>()?;
        let result: Vec<u8> = right.map_or_else(|| Some(implicit()), term)?;
        let is_new = |(at, letter): (usize, &u8)| {
            !result[..at].contains(letter) && (*letter == ELLIPSIS || count(letter) > 0)
        };
        result.iter().enumerate().all(is_new).then_some(Einsum { terms, result: result.clone() })
    };
    match (compact.len() <= MOST_EQUATION_BYTES).then(einsum).flatten() {
        Some(einsum) => Ok(einsum),
        None => refuse!(
            InvalidGraph,
            "the equation {} cannot be read; write it like \"ij,jk->ik\", with letters of the operands once each in the result",
            Quoted(equation)
        ),
    }
}

/// Puts `count` labels in place of a term's ellipsis.
fn labels(term: &[u8], count: u8) -> Vec<Label> {
    term.iter()
        .flat_map(|&letter| if letter == ELLIPSIS { (0..count).rev().collect() } else { vec![letter] })
        .collect()
}

impl Signature for Einsum {
    type Work = Box<Contraction>;

    const ROWS: &[Row<Self>] = &[("Einsum", 1..=MOST_OPERANDS, parse)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let dtype = common_dtype(&inputs.dtypes(), Accepts::Numbers)?;
        let specs = inputs.specs();
        if specs.len() != self.terms.len() {
            refuse!(
                InvalidGraph,
                "the equation has {} operands, and the node has {}",
                self.terms.len(),
                specs.len()
            );
        }
        let mut operands = Vec::new();
        let mut extents = BTreeMap::new();
        for (term, spec) in self.terms.iter().zip(specs) {
            let own = labels(term, (spec.shape().len() + 1).saturating_sub(term.len()) as u8);
            let written = String::from_utf8_lossy(term).replace('.', "...");
            if own.len() != spec.shape().len() {
                refuse!(ShapeMismatch, "the operand {written} is {spec}; give it one letter for each axis");
            }
            for (&label, &extent) in own.iter().zip(spec.shape()) {
                let known = extents.entry(label).or_insert(extent);
                if *known != extent && *known != 1 && extent != 1 {
                    refuse!(
                        ShapeMismatch,
                        "the operand {written} is {spec}, and has {extent} where another axis of that letter has {known}"
                    );
                }
                *known = if extent == 1 { *known } else { extent };
            }
            operands.push(own);
        }
        let result = labels(&self.result, extents.range(..b'A').count() as u8);
        let spec = TensorSpec::new(dtype, Vec::from_iter(result.iter().map(|label| extents[label])))?;
        if extents.values().any(|&extent| extent == 0) {
            return Ok((spec, Resolved::Fill(Scalar::Int(0))));
        }
        Ok((spec, Resolved::Computed(Box::new(Contraction { operands, result, extents }))))
    }
}

impl Contraction {
    /// Whether a label outlives the product of the operands up to that one. They are multiplied from left to right.
    pub fn is_needed_after(&self, operand: usize, label: Label) -> bool {
        self.operands[operand + 1..].iter().chain([&self.result]).any(|labels| labels.contains(&label))
    }

    pub(super) fn cost(&self, dtype: DType) -> Cost {
        let volume = |is_counted: &dyn Fn(Label) -> bool| {
            self.extents
                .iter()
                .filter(|&(&label, _)| is_counted(label))
                .map(|(_, &extent)| extent as f64)
                .product::<f64>()
        };
        let mut cost = Cost { dtype, ..Cost::default() };
        for (operand, own) in self.operands.iter().enumerate() {
            let has_appeared = |label| self.operands[..=operand].iter().any(|labels| labels.contains(&label));
            let is_kept = |label| has_appeared(label) && self.is_needed_after(operand, label);
            let points = volume(&|label| is_kept(label) || own.contains(&label));
            let elements = if dtype.is_integer() {
                points
            } else {
                volume(&is_kept) + volume(&|label| own.contains(&label))
            };
            cost.flops += 2.0 * points;
            cost.bytes_moved += 2.0 * elements * dtype.size() as f64;
        }
        cost
    }
}
