//! An operation with its attributes, parsed once and recorded many times.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use telegpu_graph::ops::{Op, Primitive, StateOp};
use telegpu_graph::{Attribute, DType, Known, NodeDef, Part, Quoted, Result, TensorSpec, refuse};

#[derive(Clone)]
pub struct Operation(Arc<Parsed>);

struct Parsed {
    /// Its name is the label, and its inputs say only which operands are given.
    node: NodeDef,
    op: Op,
    results: u8,
    /// Equal operations have equal digests, which are wide enough that different ones never do.
    digest: [u64; 2],
}

static IDENTITY: LazyLock<Operation> = LazyLock::new(|| Operation::unary("Identity", None));
static CASTS: LazyLock<[Operation; 3]> =
    LazyLock::new(|| [DType::F16, DType::BF16, DType::F32].map(|to| Operation::unary("Cast", Some(to))));

impl Operation {
    /// `is_given` says for each operand whether it is there. The label names the operation's nodes in errors and inspections.
    pub fn new(
        name: &str,
        attributes: BTreeMap<String, Attribute>,
        is_given: &[bool],
        results: u8,
        label: Option<String>,
    ) -> Result<Self> {
        let inputs = is_given.iter().map(|&is_given| if is_given { "given" } else { "" });
        let node = NodeDef::new(label.unwrap_or_else(|| name.to_lowercase()), name, inputs)
            .with_attributes(attributes);
        let op = Op::parse(&node)?;
        if !op.named_results().unwrap_or(1..=1).contains(&results.into()) {
            refuse!(InvalidGraph, "{name} does not have {results} result(s) with these attributes");
        }
        let text = format!("{node:?} {results}");
        let digest = [0_u8, 1].map(|half| {
            let mut hasher = DefaultHasher::new();
            (half, &text).hash(&mut hasher);
            for attribute in node.attributes.values() {
                if let Attribute::Tensor(values) = attribute {
                    values.hash(&mut hasher);
                }
            }
            hasher.finish()
        });
        Ok(Self(Arc::new(Parsed { node, op, results, digest })))
    }

    fn unary(name: &str, to: Option<DType>) -> Self {
        let attributes = to.map(|to| ("to".to_owned(), to.into())).into_iter().collect();
        Self::new(name, attributes, &[true], 1, None).expect("the operation exists, and takes one input")
    }

    pub(crate) fn identity() -> Self {
        IDENTITY.clone()
    }

    pub(crate) fn is_identity(&self) -> bool {
        self.digest() == IDENTITY.digest()
    }

    /// Gives the two casts that round a 16-bit value which a fused kernel would keep in f32.
    pub(crate) fn rounding(half: DType) -> [(Self, DType); 2] {
        [(CASTS[2].clone(), DType::F32), (CASTS[usize::from(half == DType::BF16)].clone(), half)]
    }

    /// Whether it does something to its operands that a failed launch could not take back, or runs the caller's code.
    pub fn needs_own_launch(&self) -> bool {
        matches!(self.0.op, Op::Kernel(_) | Op::State(StateOp::Spare | StateOp::Donate))
    }

    /// Returns the positions of the operands that it overwrites.
    pub fn written_operands(&self) -> &[usize] {
        self.0.op.written_inputs()
    }

    pub(crate) fn op(&self) -> &Op {
        &self.0.op
    }

    pub(crate) fn node(&self) -> &NodeDef {
        &self.0.node
    }

    pub(crate) fn results(&self) -> u8 {
        self.0.results
    }

    pub(crate) fn digest(&self) -> [u64; 2] {
        self.0.digest
    }

    /// Applies the server's own shape rule.
    pub(crate) fn resolve(&self, operands: &[Option<Known>], result: u8) -> Result<(TensorSpec, Primitive)> {
        let Parsed { node, op, results, .. } = &*self.0;
        if !operands.iter().map(Option::is_none).eq(node.inputs.iter().map(String::is_empty)) {
            refuse!(InvalidGraph, "{} was made for other operands", node.op);
        }
        let part = Part { index: result, count: *results, group: 0 };
        op.resolve_alone(operands, part)
            .map_err(|error| error.within(format_args!("node {}", Quoted(&node.name))))
    }
}
