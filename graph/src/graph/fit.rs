//! Matches a launch's tensors to a graph's inputs and outputs.

use std::collections::{BTreeSet, HashMap};

use super::Graph;
use crate::{Dim, Dims, InputDef, Quoted, Result, TensorSpec, ValueId, quoted_list, refuse};

/// For up to this many names, comparing them is quicker than hashing them.
const FEW_NAMES: usize = 12;

/// Each symbol's extent, and the input that decided it.
type Symbols<'a> = HashMap<&'a str, (u64, &'a str)>;

impl Graph {
    /// Puts values that are given by name into the order of the graph's inputs. Of two with one name, the later counts.
    pub fn arrange_inputs<T>(&self, named: impl IntoIterator<Item = (impl AsRef<str>, T)>) -> Result<Vec<T>> {
        let names = self.inputs.iter().map(|input| input.name.as_str());
        let arranged = arrange("input", names.clone(), named)?;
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

    /// Like [`arrange_inputs`](Self::arrange_inputs), but an input that is not given is `None`.
    pub fn arrange_some_inputs<T>(
        &self,
        named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    ) -> Result<Vec<Option<T>>> {
        arrange("input", self.inputs.iter().map(|input| input.name.as_str()), named)
    }

    /// Puts values that are given by name into the order of the graph's outputs.
    pub fn arrange_outputs<T>(
        &self,
        named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
    ) -> Result<Vec<Option<T>>> {
        arrange("output", self.output_names(), named)
    }

    /// Checks tensors against the inputs at their positions, and against each other.
    pub fn check_fit<'a>(&self, inputs: impl IntoIterator<Item = (ValueId, &'a TensorSpec)>) -> Result<()> {
        let mut symbols = Symbols::new();
        for (input, given) in inputs {
            fit(&self.inputs[input], given, &mut symbols)?;
        }
        Ok(())
    }

    /// Returns the spec of every input. An input that is not given takes its symbols from those that are, or else
    /// from `dims`, and otherwise each is 1.
    pub fn complete_specs(
        &self,
        given: &[Option<&TensorSpec>],
        dims: &HashMap<String, u64>,
    ) -> Result<Vec<TensorSpec>> {
        let symbols = self.inputs.iter().flat_map(|input| &input.shape);
        let symbols: BTreeSet<_> = symbols
            .filter_map(|dim| if let Dim::Symbol(symbol) = dim { Some(symbol.as_str()) } else { None })
            .collect();
        if let Some(unknown) = dims.keys().filter(|name| !symbols.contains(name.as_str())).min() {
            refuse!(
                InvalidRequest,
                "the graph has no dimension {}; it has {}",
                Quoted(unknown),
                quoted_list(symbols)
            );
        }
        let mut symbols: Symbols =
            dims.iter().map(|(name, &extent)| (name.as_str(), (extent, "dims"))).collect();
        for (input, given) in self.inputs.iter().zip(given) {
            if let Some(given) = given {
                fit(input, given, &mut symbols)?;
            }
        }
        self.inputs
            .iter()
            .map(|input| input.spec(|symbol| symbols.get(symbol).map_or(1, |&(extent, _)| extent)))
            .collect()
    }
}

impl InputDef {
    pub fn spec(&self, extent_of: impl Fn(&str) -> u64) -> Result<TensorSpec> {
        let extent = |dim: &Dim| match dim {
            Dim::Fixed(extent) => *extent,
            Dim::Symbol(symbol) => extent_of(symbol),
        };
        TensorSpec::new(self.dtype, Vec::from_iter(self.shape.iter().map(extent)))
            .map_err(|error| error.within(format_args!("input {}", Quoted(&self.name))))
    }
}

fn arrange<'a, T>(
    kind: &str,
    names: impl Iterator<Item = &'a str> + Clone,
    named: impl IntoIterator<Item = (impl AsRef<str>, T)>,
) -> Result<Vec<Option<T>>> {
    let mut arranged = Vec::from_iter(names.clone().map(|_| None));
    let index: Option<HashMap<_, _>> = (arranged.len() > FEW_NAMES).then(|| names.clone().zip(0..).collect());
    for (name, value) in named {
        let name = name.as_ref();
        let position = index
            .as_ref()
            .map_or_else(|| names.clone().position(|known| known == name), |index| index.get(name).copied());
        let Some(position) = position else {
            refuse!(
                InvalidRequest,
                "the graph has no {kind} {}; it has {}",
                Quoted(name),
                quoted_list(names)
            );
        };
        arranged[position] = Some(value);
    }
    Ok(arranged)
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
