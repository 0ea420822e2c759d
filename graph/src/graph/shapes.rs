//! Fitting a launch's tensors to a graph.

use std::collections::HashMap;

use super::Graph;
use crate::{Dim, Dims, InputDef, Quoted, Result, TensorSpec, quoted_list, refuse};

/// Each symbol's extent, and the input that decided it.
type Symbols<'a> = HashMap<&'a str, (u64, &'a str)>;

impl Graph {
    /// Puts values that are given by name into the order of the graph's inputs.
    pub fn arrange_inputs<T>(&self, mut named: HashMap<String, T>) -> Result<Vec<T>> {
        let names = self.inputs.iter().map(|input| input.name.as_str());
        let arranged = arrange("input", names.clone(), &mut named)?;
        let missing = names.zip(&arranged).filter(|(_, value)| value.is_none()).map(|(name, _)| name);
        if missing.clone().next().is_some() {
            refuse!(
                InvalidRequest,
                "the graph needs a tensor for each input; missing: {}",
                quoted_list(missing)
            );
        }
        Ok(arranged.into_iter().flatten().collect())
    }

    /// Puts values that are given by name into the order of the graph's outputs.
    pub fn arrange_outputs<T>(&self, mut named: HashMap<String, T>) -> Result<Vec<Option<T>>> {
        arrange("output", self.output_names(), &mut named)
    }

    /// The type and shape of every value, given those of the inputs.
    pub fn value_specs(&self, inputs: &[TensorSpec]) -> Result<Vec<TensorSpec>> {
        if inputs.len() != self.inputs.len() {
            refuse!(InvalidRequest, "the graph takes {} inputs, not {}", self.inputs.len(), inputs.len());
        }
        let mut symbols = Symbols::new();
        for (declared, given) in self.inputs.iter().zip(inputs) {
            fit(declared, given, &mut symbols)?;
        }
        let mut specs = inputs.to_vec();
        for node in &self.nodes {
            let operands: Vec<_> = node.inputs.iter().map(|&input| &specs[input]).collect();
            let result = node
                .op
                .result(&operands)
                .map_err(|error| error.within(format_args!("node {}", Quoted(&node.name))))?;
            specs.push(result);
        }
        Ok(specs)
    }
}

fn arrange<'a, T>(
    kind: &str,
    names: impl Iterator<Item = &'a str> + Clone,
    named: &mut HashMap<String, T>,
) -> Result<Vec<Option<T>>> {
    let arranged = names.clone().map(|name| named.remove(name)).collect();
    match named.keys().min() {
        Some(unknown) => refuse!(
            InvalidRequest,
            "the graph has no {kind} {}; it has {}",
            Quoted(unknown),
            quoted_list(names)
        ),
        None => Ok(arranged),
    }
}

fn fit<'a>(declared: &'a InputDef, given: &TensorSpec, symbols: &mut Symbols<'a>) -> Result<()> {
    let name = Quoted(&declared.name);
    if given.dtype() != declared.dtype {
        refuse!(
            TypeMismatch,
            "input {name} is {}, but the graph declares {}; convert it",
            given.dtype(),
            declared.dtype
        );
    }
    let pairs = || declared.shape.iter().zip(given.shape());
    let differs = |(dim, extent): (&Dim, &u64)| matches!(dim, Dim::Fixed(fixed) if fixed != extent);
    if declared.shape.len() != given.shape().len() || pairs().any(differs) {
        refuse!(
            ShapeMismatch,
            "input {name} is {}, but the graph declares {}",
            Dims(given.shape()),
            Dims(&declared.shape)
        );
    }
    for (dim, &extent) in pairs() {
        let Dim::Symbol(symbol) = dim else { continue };
        let (bound, source) = *symbols.entry(symbol).or_insert((extent, &declared.name));
        if bound != extent {
            refuse!(
                ShapeMismatch,
                "the dimension {} is {bound} in input {} but {extent} in input {name}; they must agree",
                Quoted(symbol),
                Quoted(source)
            );
        }
    }
    Ok(())
}
