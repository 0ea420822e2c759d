//! Graphs written as expressions.

use std::cell::RefCell;
use std::collections::HashMap;

use telegpu_graph::{Attribute, DType, Dim, GraphDef, HostTensor, NodeDef};

use crate::Tensor;

/// Collects nodes as they are written. [`Client::build_graph`](crate::Client::build_graph) reports any mistakes.
///
/// ```
/// use telegpu_client::{DType, Dim, GraphBuilder};
///
/// let graph = GraphBuilder::default();
/// let x = graph.input("x", DType::F32, [Dim::from("batch"), Dim::from(384)]);
/// let weight = graph.input("weight", DType::F32, [384, 10]);
/// (x.matmul(weight) * graph.scalar(DType::F32, 0.5)).softmax(-1).output("scores");
/// assert_eq!(graph.definition().nodes.len(), 4);
/// ```
#[derive(Default)]
pub struct GraphBuilder(RefCell<Draft>);

#[derive(Default)]
struct Draft {
    /// Of every value. Nodes refer to values by position, so that they can be named later.
    names: Vec<String>,
    inputs: Vec<(usize, DType, Vec<Dim>)>,
    nodes: Vec<DraftNode>,
    /// For each value that a node makes, that node's position.
    makers: HashMap<usize, usize>,
    outputs: Vec<usize>,
    bindings: Vec<(usize, Tensor)>,
    no_fuse: bool,
}

struct DraftNode {
    value: usize,
    definition: NodeDef,
    inputs: Vec<Option<usize>>,
    after: Vec<usize>,
    parts: Vec<usize>,
}

/// An input, or a node's result.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    graph: &'a GraphBuilder,
    index: usize,
}

impl GraphBuilder {
    fn value(&self, name: impl FnOnce(usize) -> String) -> Value<'_> {
        let names = &mut self.0.borrow_mut().names;
        names.push(name(names.len()));
        Value { graph: self, index: names.len() - 1 }
    }

    /// A tensor that each launch supplies. A dimension is a number, or a name that each launch binds.
    pub fn input(
        &self,
        name: &str,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Value<'_> {
        let (value, shape) = (self.value(|_| name.to_owned()), shape.into_iter().map(Into::into).collect());
        self.0.borrow_mut().inputs.push((value.index, dtype, shape));
        value
    }

    /// An input that launches may leave out: a constant, or state if some node [`assign`](Value::assign)s to it.
    pub fn bound(&self, name: &str, tensor: &Tensor) -> Value<'_> {
        let value = self.input(name, tensor.dtype(), tensor.shape().iter().copied());
        self.0.borrow_mut().bindings.push((value.index, tensor.clone()));
        value
    }

    /// Values that are part of the graph. Bind large ones instead.
    pub fn constant(&self, values: HostTensor) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", values)
    }

    pub fn scalar(&self, dtype: DType, value: f64) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", value).with("dtype", dtype)
    }

    /// An i64 vector, as shapes and axes are.
    pub fn ints(&self, values: &[i64]) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", values)
    }

    /// Any operation, by its ONNX name. `None` leaves an optional input out.
    ///
    /// # Panics
    /// If an input comes from another builder.
    pub fn op<'a>(
        &'a self,
        op: &str,
        inputs: impl IntoIterator<Item = impl Into<Option<Value<'a>>>>,
    ) -> Value<'a> {
        let inputs = inputs.into_iter().map(|input| input.into().map(|input| input.index_in(self))).collect();
        let value = self.value(|index| format!("{}_{index}", op.to_ascii_lowercase()));
        let draft = &mut *self.0.borrow_mut();
        draft.makers.insert(value.index, draft.nodes.len());
        let definition = NodeDef::new("", op, [""; 0]);
        draft.nodes.push(DraftNode {
            value: value.index,
            definition,
            inputs,
            after: Vec::new(),
            parts: Vec::new(),
        });
        value
    }

    /// Your own CUDA C++ kernel. Each argument is a number, `$0` for the first input, `$out`,
    /// `size($0)` or `dim($0, 1)`. The client must be opened with [`own_kernels`](crate::Options::own_kernels).
    pub fn kernel<'a>(
        &'a self,
        source: &str,
        entry: &str,
        inputs: impl IntoIterator<Item = Value<'a>>,
        arguments: &[&str],
    ) -> Value<'a> {
        let arguments = Attribute::Texts(arguments.iter().map(|&argument| argument.to_owned()).collect());
        self.op("Kernel", inputs).with("source", source).with("entry", entry).with("arguments", arguments)
    }

    /// Runs every operation as a step of its own.
    pub fn no_fuse(&self, is_set: bool) {
        self.0.borrow_mut().no_fuse = is_set;
    }

    /// What has been written so far, without the bindings.
    pub fn definition(&self) -> GraphDef {
        let draft = self.0.borrow();
        let name = |&value: &usize| draft.names[value].clone();
        let mut graph = draft.inputs.iter().fold(GraphDef::default(), |graph, (value, dtype, shape)| {
            graph.input(name(value), *dtype, shape.clone())
        });
        graph.nodes.extend(draft.nodes.iter().map(|node| {
            let mut definition = node.definition.clone().outputs(node.parts.iter().map(name));
            definition.name = name(&node.value);
            definition.inputs =
                node.inputs.iter().map(|input| input.as_ref().map(name).unwrap_or_default()).collect();
            definition.after = node.after.iter().map(name).collect();
            definition
        }));
        (graph.outputs, graph.no_fuse) = (draft.outputs.iter().map(name).collect(), draft.no_fuse);
        graph
    }

    pub(crate) fn bindings(&self) -> HashMap<String, Tensor> {
        let draft = self.0.borrow();
        draft.bindings.iter().map(|(value, tensor)| (draft.names[*value].clone(), tensor.clone())).collect()
    }
}

/// Methods for operations whose other inputs are values, and whose one attribute, if any, is an argument.
macro_rules! operations {
    ($($method:ident = $op:literal($($input:ident),*) $({$attribute:ident: $type:ty})?;)*) => {$(
        #[doc = concat!("ONNX's `", $op, "`.")]
        pub fn $method(self $(, $input: Self)* $(, $attribute: $type)?) -> Self {
            self.graph.op($op, [self $(, $input)*])$(.with(stringify!($attribute), $attribute))?
        }
    )*};
}

impl<'a> Value<'a> {
    fn index_in(self, graph: &GraphBuilder) -> usize {
        assert!(std::ptr::eq(self.graph, graph), "the value comes from another GraphBuilder");
        self.index
    }

    fn change_node(self, change: impl FnOnce(&mut DraftNode)) -> Self {
        let draft = &mut *self.graph.0.borrow_mut();
        let node = draft.makers.get(&self.index).expect("an input has no attributes or edges");
        change(&mut draft.nodes[*node]);
        self
    }

    /// The name by which edits and inspections know it.
    pub fn named(self, name: &str) -> Self {
        name.clone_into(&mut self.graph.0.borrow_mut().names[self.index]);
        self
    }

    /// Makes it an output, under this name.
    pub fn output(self, name: &str) -> Self {
        // Renaming an input, or an earlier output, would take away a name that launches use.
        let is_taken = {
            let draft = self.graph.0.borrow();
            !draft.makers.contains_key(&self.index) || draft.outputs.contains(&self.index)
        };
        let value = if is_taken { self.graph.op("Identity", [self]) } else { self }.named(name);
        self.graph.0.borrow_mut().outputs.push(value.index);
        value
    }

    /// Sets an attribute of its node.
    ///
    /// # Panics
    /// If it is an input. The same holds for [`after`](Self::after).
    pub fn with(self, attribute: &str, value: impl Into<Attribute>) -> Self {
        self.change_node(|node| drop(node.definition.attributes.insert(attribute.to_owned(), value.into())))
    }

    /// Makes its node wait for another that it does not read.
    pub fn after(self, earlier: Self) -> Self {
        self.change_node(|node| node.after.push(earlier.index_in(self.graph)))
    }

    /// Overwrites this input, which makes it state. The result is the new value.
    pub fn assign(self, value: Self) -> Self {
        self.graph.op("Assign", [self, value])
    }

    /// Equal parts along an axis.
    pub fn split<const N: usize>(self, axis: i64) -> [Self; N] {
        let whole = self.graph.op("Split", [self]).with("axis", axis);
        let parts: [Self; N] = std::array::from_fn(|_| self.graph.value(|index| format!("part_{index}")));
        let draft = &mut *self.graph.0.borrow_mut();
        let node = draft.makers[&whole.index];
        draft.nodes[node].parts = parts.iter().map(|part| part.index).collect();
        draft.makers.extend(parts.iter().map(|part| (part.index, node)));
        parts
    }

    /// The elements from `start` up to `end` along an axis.
    pub fn slice(self, axis: i64, start: i64, end: i64) -> Self {
        self.graph.op("Slice", [self]).with("axes", axis).with("starts", start).with("ends", end)
    }

    /// For a condition: `chosen` where it holds, else `otherwise`.
    pub fn select(self, chosen: Self, otherwise: Self) -> Self {
        self.graph.op("Where", [self, chosen, otherwise])
    }

    operations! {
        matmul = "MatMul"(right);
        gemm = "Gemm"(b, c);
        pow = "Pow"(exponent);
        min = "Min"(other);
        max = "Max"(other);
        clip = "Clip"(least, most);
        equal = "Equal"(other);
        less = "Less"(other);
        less_or_equal = "LessOrEqual"(other);
        greater = "Greater"(other);
        greater_or_equal = "GreaterOrEqual"(other);
        cast = "Cast"() {to: DType};
        relu = "Relu"();
        gelu = "Gelu"();
        sigmoid = "Sigmoid"();
        tanh = "Tanh"();
        erf = "Erf"();
        exp = "Exp"();
        log = "Log"();
        sqrt = "Sqrt"();
        abs = "Abs"();
        sin = "Sin"();
        cos = "Cos"();
        reduce_sum = "ReduceSum"() {axes: &[i64]};
        reduce_mean = "ReduceMean"() {axes: &[i64]};
        reduce_max = "ReduceMax"() {axes: &[i64]};
        arg_max = "ArgMax"() {axis: i64};
        cum_sum = "CumSum"() {axis: i64};
        softmax = "Softmax"() {axis: i64};
        layer_norm = "LayerNormalization"(scale, bias);
        rms_norm = "RMSNormalization"(scale);
        attention = "Attention"(keys, values);
        gather = "Gather"(indices) {axis: i64};
        concat = "Concat"(other) {axis: i64};
        reshape = "Reshape"() {shape: &[i64]};
        transpose = "Transpose"() {perm: &[i64]};
        expand = "Expand"(shape);
        squeeze = "Squeeze"() {axes: &[i64]};
        unsqueeze = "Unsqueeze"() {axes: &[i64]};
        shape = "Shape"();
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl std::ops::$op for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.graph.op(stringify!($op), [self, other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
