//! Builds a graph in code.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt;

use crate::{Attribute, DType, Dim, GraphDef, HostTensor, InputDef, NodeDef, TensorSpec};

/// Collects nodes as they are written. Mistakes are reported when the graph is checked.
///
/// `T` is the kind of tensor that inputs can be [`bound`](Self::bound) to.
///
/// ```
/// use telegpu_graph::{DType, Dim, GraphBuilder};
///
/// let graph: GraphBuilder = GraphBuilder::default();
/// let x = graph.input("x", DType::F32, [Dim::from("batch"), Dim::from(384)]);
/// let weight = graph.input("weight", DType::F32, [384, 10]);
/// (x.matmul(weight) * graph.scalar(DType::F32, 0.5)).softmax(-1).output("scores");
/// assert_eq!(graph.definition().nodes.len(), 4);
/// ```
pub struct GraphBuilder<T = HostTensor> {
    draft: RefCell<Draft>,
    bindings: RefCell<Vec<(usize, T)>>,
}

#[derive(Default)]
struct Draft {
    /// The graph that is being extended, which is empty for a new one.
    base: GraphDef,
    /// The names that `base` uses, which generated names avoid.
    taken: HashSet<String>,
    /// Every generated name starts with this prefix.
    prefix: String,
    /// The name of every value. Nodes refer to values by position, so that values can be named later.
    names: Vec<String>,
    inputs: Vec<(usize, DType, Vec<Dim>)>,
    nodes: Vec<DraftNode>,
    /// For each value that a node makes, this is the node's position.
    producers: HashMap<usize, usize>,
    outputs: Vec<usize>,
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
    draft: &'a RefCell<Draft>,
    index: usize,
}

impl<T> fmt::Debug for GraphBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphBuilder").finish_non_exhaustive()
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Value").field(&self.name()).finish()
    }
}

impl<T> Default for GraphBuilder<T> {
    fn default() -> Self {
        Self { draft: RefCell::default(), bindings: RefCell::default() }
    }
}

impl<T> GraphBuilder<T> {
    /// Adds to an existing graph. The names of the new nodes start with `prefix`.
    pub fn extending(base: GraphDef, prefix: &str) -> Self {
        let inputs = base.inputs.iter().map(|input| &input.name);
        let results = base.nodes.iter().flat_map(|node| node.outputs.iter().chain([&node.name]));
        let taken = inputs.chain(results).cloned().collect();
        let draft = Draft { base, taken, prefix: prefix.to_owned(), ..Draft::default() };
        Self { draft: draft.into(), bindings: RefCell::default() }
    }

    /// A value of the graph that is being extended.
    pub fn existing(&self, name: &str) -> Value<'_> {
        Value::new(&self.draft, name.to_owned())
    }

    /// Adds a tensor that each launch supplies. A dimension is a number, or a name that each launch binds.
    pub fn input(
        &self,
        name: &str,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Value<'_> {
        let value = Value::new(&self.draft, name.to_owned());
        let shape = shape.into_iter().map(Into::into).collect();
        self.draft.borrow_mut().inputs.push((value.index, dtype, shape));
        value
    }

    /// An input that launches may leave out: a constant, or state if some node [`assign`](Value::assign)s to it.
    pub fn bound(&self, name: &str, tensor: &T) -> Value<'_>
    where
        T: AsRef<TensorSpec> + Clone,
    {
        let spec = tensor.as_ref();
        let value = self.input(name, spec.dtype(), spec.shape().iter().copied());
        self.bindings.borrow_mut().push((value.index, tensor.clone()));
        value
    }

    /// Adds a tensor that is stored in the graph itself. Bind a large one instead.
    pub fn constant(&self, values: HostTensor) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", values)
    }

    /// Adds a constant with no axes.
    pub fn scalar(&self, dtype: DType, value: f64) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", value).with("dtype", dtype)
    }

    /// Adds a constant i64 vector, which is how shapes and axes are given.
    pub fn ints(&self, values: &[i64]) -> Value<'_> {
        self.op("Constant", [] as [Value; 0]).with("value", values)
    }

    /// Adds any operation, by its ONNX name. `None` leaves an optional input out.
    ///
    /// # Panics
    /// It panics if an input comes from another builder.
    pub fn op<'a>(
        &'a self,
        op: &str,
        inputs: impl IntoIterator<Item = impl Into<Option<Value<'a>>>>,
    ) -> Value<'a> {
        Value::of_op(&self.draft, op, inputs.into_iter().map(Into::into))
    }

    /// Adds your own CUDA C++ kernel. Each argument is a number, `$0` for the first input, `$out`, `size($0)` or
    /// `dim($0, 1)`. The client must be opened with `own_kernels`.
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

    /// Makes a failed launch leave the graph's state as it was. `flag` is an input of one bool, which starts as false. It
    /// takes the failure, and later launches that are given the same flag are skipped.
    pub fn spare_state(&self, flag: Value) {
        flag.op("SpareState", [flag]);
    }

    /// Runs every operation as a step of its own.
    pub fn no_fuse(&self, is_set: bool) {
        self.draft.borrow_mut().base.no_fuse = is_set;
    }

    /// Returns the graph that has been built so far, without the bindings.
    pub fn definition(&self) -> GraphDef {
        let draft = self.draft.borrow();
        let name = |&value: &usize| draft.names[value].clone();
        let mut graph = draft.base.clone();
        for (value, dtype, shape) in &draft.inputs {
            graph.inputs.push(InputDef::new(name(value), *dtype, shape.clone()));
        }
        for node in &draft.nodes {
            let mut definition = node.definition.clone().outputs(node.parts.iter().map(name));
            definition.name = name(&node.value);
            definition.inputs =
                node.inputs.iter().map(|input| input.as_ref().map(name).unwrap_or_default()).collect();
            definition.after = node.after.iter().map(name).collect();
            graph.nodes.push(definition);
        }
        graph.outputs.extend(draft.outputs.iter().map(name));
        graph
    }

    /// The bound tensors, by their inputs' names.
    pub fn bindings(&self) -> HashMap<String, T>
    where
        T: Clone,
    {
        let draft = self.draft.borrow();
        self.bindings
            .borrow()
            .iter()
            .map(|(value, tensor)| (draft.names[*value].clone(), tensor.clone()))
            .collect()
    }
}

/// Methods for operations whose other inputs are values, and whose one attribute, if any, is an argument.
macro_rules! operations {
    ($($method:ident = $op:literal($($input:ident),*) $({$attribute:ident: $type:ty})?;)*) => {$(
        #[doc = concat!("ONNX's `", $op, "`.")]
        pub fn $method(self $(, $input: Self)* $(, $attribute: $type)?) -> Self {
            self.op($op, [self $(, $input)*])$(.with(stringify!($attribute), $attribute))?
        }
    )*};
}

impl<'a> Value<'a> {
    fn new(draft: &'a RefCell<Draft>, name: String) -> Self {
        let names = &mut draft.borrow_mut().names;
        names.push(name);
        Self { draft, index: names.len() - 1 }
    }

    /// A value with a generated name, such as `relu_3`.
    fn unnamed(draft: &'a RefCell<Draft>, stem: &str) -> Self {
        let name = {
            let Draft { prefix, names, taken, .. } = &*draft.borrow();
            let mut name = format!("{prefix}{stem}_{}", names.len());
            while taken.contains(&name) {
                name.push('_');
            }
            name
        };
        Self::new(draft, name)
    }

    fn of_op(draft: &'a RefCell<Draft>, op: &str, inputs: impl IntoIterator<Item = Option<Self>>) -> Self {
        let inputs = inputs.into_iter().map(|input| input.map(|input| input.index_in(draft))).collect();
        let value = Self::unnamed(draft, &op.to_ascii_lowercase());
        let draft = &mut *draft.borrow_mut();
        draft.producers.insert(value.index, draft.nodes.len());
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

    fn op<const N: usize>(self, op: &str, inputs: [Self; N]) -> Self {
        Self::of_op(self.draft, op, inputs.map(Some))
    }

    fn index_in(self, draft: &RefCell<Draft>) -> usize {
        assert!(std::ptr::eq(self.draft, draft), "the value comes from another GraphBuilder");
        self.index
    }

    /// Returns the value's current name, which [`named`](Self::named) and [`output`](Self::output) change.
    pub fn name(self) -> String {
        self.draft.borrow().names[self.index].clone()
    }

    fn change_node(self, change: impl FnOnce(&mut DraftNode)) -> Self {
        let draft = &mut *self.draft.borrow_mut();
        let node = draft.producers.get(&self.index).expect("an input has no attributes or edges");
        change(&mut draft.nodes[*node]);
        self
    }

    /// Sets the name by which edits and inspections know the value.
    pub fn named(self, name: &str) -> Self {
        name.clone_into(&mut self.draft.borrow_mut().names[self.index]);
        self
    }

    /// Makes the value an output of the graph, under this name.
    pub fn output(self, name: &str) -> Self {
        // Renaming an input, or an earlier output, would take away a name that launches use.
        let is_taken = {
            let draft = self.draft.borrow();
            !draft.producers.contains_key(&self.index) || draft.outputs.contains(&self.index)
        };
        let value = if is_taken { self.op("Identity", [self]) } else { self }.named(name);
        self.draft.borrow_mut().outputs.push(value.index);
        value
    }

    /// Sets an attribute of the node that makes this value.
    ///
    /// # Panics
    /// It panics if the value is an input, as [`after`](Self::after) does.
    pub fn with(self, attribute: &str, value: impl Into<Attribute>) -> Self {
        self.change_node(|node| drop(node.definition.attributes.insert(attribute.to_owned(), value.into())))
    }

    /// Makes this value's node wait for another node that it does not read.
    pub fn after(self, earlier: Self) -> Self {
        self.change_node(|node| node.after.push(earlier.index_in(self.draft)))
    }

    /// Overwrites this input, which makes it state. The result is the new value.
    pub fn assign(self, value: Self) -> Self {
        self.op("Assign", [self, value])
    }

    /// Overwrites the elements from `start` up to `end` along an axis of this input. The result is the whole new state.
    pub fn assign_slice(self, axis: i64, start: i64, end: i64, value: Self) -> Self {
        self.assign(value).with("axes", axis).with("starts", start).with("ends", end)
    }

    /// Lets each launch reuse this input's memory. The tensor that it is given is gone afterwards.
    pub fn donate(self) -> Self {
        self.op("Donate", [self])
    }

    /// Splits the value into equal parts along an axis.
    pub fn split<const N: usize>(self, axis: i64) -> [Self; N] {
        self.op("Split", [self]).with("axis", axis).results()
    }

    /// Takes this value as a node of an operation that has several results, and returns those.
    ///
    /// # Panics
    /// It panics if the value is an input.
    pub fn results<const N: usize>(self) -> [Self; N] {
        let parts: [Self; N] = std::array::from_fn(|_| Self::unnamed(self.draft, "part"));
        let draft = &mut *self.draft.borrow_mut();
        let node = draft.producers[&self.index];
        draft.nodes[node].parts = parts.iter().map(|part| part.index).collect();
        draft.producers.extend(parts.iter().map(|part| (part.index, node)));
        parts
    }

    /// Takes the elements from `start` up to `end` along an axis.
    pub fn slice(self, axis: i64, start: i64, end: i64) -> Self {
        self.op("Slice", [self]).with("axes", axis).with("starts", start).with("ends", end)
    }

    /// Takes this value as a condition, and gives `chosen` where it holds and `otherwise` elsewhere.
    pub fn select(self, chosen: Self, otherwise: Self) -> Self {
        self.op("Where", [self, chosen, otherwise])
    }

    /// Attends within each of several sequences that lie one behind the other, and have those lengths.
    pub fn packed_attention(self, keys: Self, values: Self, lengths: Self, max_length: i64) -> Self {
        self.op("PackedAttention", [self, keys, values, lengths]).with("max_length", max_length)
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
                self.op(stringify!($op), [self, other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
