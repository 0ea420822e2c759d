//! Finds the macro for an operator's arguments, and copies it to the tape.

use std::num::NonZeroUsize;

use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyTuple};
use telegpu_graph::Scalar;

use super::{dlpack, storages};
use crate::array::operand;
use crate::error::Result;
use crate::function::{Argument, Frozen};
use crate::tape::Tape;

const CACHED_MACROS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// What an operator does for one signature.
#[pyclass(frozen, module = "telegpu._native")]
pub struct Macro {
    function: Py<Frozen>,
    /// The extents and the strides of each result that is not left out.
    results: Vec<Option<Vec<(u64, i64)>>>,
    /// It takes a list of the results, and nests them as the operator does. A single result needs none.
    nest: Option<Py<PyAny>>,
    /// Whether a node is named after the script's line, so that the macro stands for no other line.
    names_line: bool,
}

#[pyclass(frozen, module = "telegpu._native")]
pub struct Macros {
    cache: Mutex<LruCache<Vec<u64>, Py<Macro>, RandomState>>,
    /// The numbers that stand in a signature for objects such as types and names.
    numbers: Py<PyDict>,
    /// It makes an operand of a tensor on the CPU.
    from_host: Py<PyAny>,
    /// It gives the script's line.
    line: Py<PyAny>,
}

/// Each word of a signature that stands for an argument follows one of these.
enum Tag {
    Nothing,
    Flag,
    Int,
    Float,
    List,
    Tensor,
    TensorOnHost,
    Object,
    Variable,
}

/// Puts what decides the macro into the signature, and the rest among the arguments.
struct Reader<'a, 'py> {
    macros: &'a Macros,
    /// It has the positions and the names of the parameters whose numbers are inputs of the graph.
    variables: &'a Bound<'py, PyDict>,
    signature: Vec<u64>,
    arguments: Vec<Argument>,
}

#[pymethods]
impl Macro {
    #[new]
    fn new(
        function: Py<Frozen>,
        results: Vec<Option<Vec<(u64, i64)>>>,
        nest: Option<Py<PyAny>>,
        names_line: bool,
    ) -> Self {
        Self { function, results, nest, names_line }
    }
}

#[pymethods]
impl Macros {
    #[new]
    fn new(py: Python, from_host: Py<PyAny>, line: Py<PyAny>) -> Self {
        let cache = Mutex::new(LruCache::with_hasher(CACHED_MACROS, RandomState::default()));
        Self { cache, numbers: PyDict::new(py).unbind(), from_host, line }
    }

    fn __len__(&self) -> usize {
        self.cache.lock().len()
    }

    /// Records a kernel's call, and gives its results. For a new signature, the kernel's `trace` makes the macro.
    fn run<'py>(
        &self,
        tape: &Tape,
        kernel: &Bound<'py, PyAny>,
        variables: &Bound<'py, PyDict>,
        default_dtype: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> Result<Bound<'py, PyAny>> {
        let py = kernel.py();
        let mut signature = Vec::with_capacity(64);
        // Both live as long as the process, so their addresses stand for them.
        signature.extend([kernel, default_dtype].map(|object| object.as_ptr().addr() as u64));
        let mut reader = Reader { macros: self, variables, signature, arguments: Vec::new() };
        for (position, value) in args.iter().enumerate() {
            reader.read(&PyInt::new(py, position), &value)?;
        }
        for (name, value) in kwargs {
            reader.signature.push(u64::MAX - self.number_of(&name)?);
            reader.read(&name, &value)?;
        }
        let Reader { signature, arguments, .. } = reader;
        let found = self.find(py, signature, |signature| {
            let key = PyBytes::new(py, &Vec::from_iter(signature.iter().flat_map(|word| word.to_le_bytes())));
            Ok(kernel.call_method1(intern!(py, "trace"), (key, args, kwargs))?.cast_into::<Macro>()?.unbind())
        })?;
        found.get().run(py, tape, arguments)
    }
}

impl Macros {
    fn find(
        &self,
        py: Python,
        signature: Vec<u64>,
        trace: impl FnOnce(&[u64]) -> PyResult<Py<Macro>>,
    ) -> PyResult<Py<Macro>> {
        let cached = |signature: &[u64]| self.cache.lock().get(signature).map(|found| found.clone_ref(py));
        let at_line =
            || Ok::<_, PyErr>([&signature[..], &[self.number_of(&self.line.bind(py).call0()?)?]].concat());
        let found = match cached(&signature) {
            Some(found) if found.get().names_line => cached(&at_line()?),
            found => found,
        };
        if let Some(found) = found {
            return Ok(found);
        }
        let traced = trace(&signature)?;
        for key in traced.get().names_line.then(at_line).transpose()?.into_iter().chain([signature]) {
            // Dropping a macro may run Python, which must not find the cache locked.
            let evicted = self.cache.lock().push(key, traced.clone_ref(py));
            drop(evicted);
        }
        Ok(traced)
    }

    fn number_of(&self, object: &Bound<PyAny>) -> PyResult<u64> {
        let numbers = self.numbers.bind(object.py());
        match numbers.get_item(object)? {
            Some(number) => number.extract(),
            None => numbers.call_method1("setdefault", (object, numbers.len()))?.extract(),
        }
    }
}

impl Macro {
    fn run<'py>(&self, py: Python<'py>, tape: &Tape, arguments: Vec<Argument>) -> Result<Bound<'py, PyAny>> {
        let mut made = tape.record_function(py, self.function.get(), arguments)?.into_iter();
        let mut results = self.results.iter().map(|axes| {
            let Some((axes, held)) = axes.as_ref().and_then(|axes| Some((axes, made.next()?))) else {
                return Ok(py.None().into_bound(py));
            };
            let dtype = held.spec().dtype();
            storages::tensor_of(Bound::new(py, held)?.into_any(), dtype, axes)
        });
        Ok(match &self.nest {
            Some(nest) => nest.bind(py).call1((results.collect::<PyResult<Vec<_>>>()?,))?,
            None => results.next().unwrap_or_else(|| Ok(py.None().into_bound(py)))?,
        })
    }
}

impl Reader<'_, '_> {
    fn read(&mut self, name: &Bound<PyAny>, value: &Bound<PyAny>) -> Result<()> {
        if value.is_none() {
            self.note(Tag::Nothing, 0);
        } else if let Some((tag, word, number)) = number(value) {
            if self.variables.contains(name)? {
                self.note(Tag::Variable, tag as u64);
                self.arguments.push(Argument::Number(number));
            } else {
                self.note(tag, word);
            }
        } else if value.is_exact_instance_of::<PyList>() || value.is_exact_instance_of::<PyTuple>() {
            self.note(Tag::List, value.len()? as u64);
            value.try_iter()?.try_for_each(|item| self.read(name, &item?))?;
        } else if let Some(seen) = dlpack::see(value)? {
            let tag = if seen.is_on_host { Tag::TensorOnHost } else { Tag::Tensor };
            self.note(tag, seen.type_number() << 32 | seen.shape.len() as u64);
            self.signature
                .extend(seen.shape.iter().copied().chain(seen.strides.iter().map(|&stride| stride as u64)));
            self.arguments.push(Argument::Operand(if seen.is_on_host {
                operand(&self.macros.from_host.bind(value.py()).call1((value,))?)?
            } else {
                telegpu_recorder::Operand::Array(storages::locate(value, seen)?.1)
            }));
        } else {
            self.note(Tag::Object, self.macros.number_of(value)?);
        }
        Ok(())
    }

    fn note(&mut self, tag: Tag, word: u64) {
        self.signature.extend([tag as u64, word]);
    }
}

/// Gives a plain number's kind, its bits and its value.
fn number(value: &Bound<PyAny>) -> Option<(Tag, u64, Scalar)> {
    if let Ok(float) = value.cast_exact::<PyFloat>() {
        return Some((Tag::Float, float.value().to_bits(), Scalar::Float(float.value())));
    }
    let tag = if value.is_exact_instance_of::<PyBool>() { Tag::Flag } else { Tag::Int };
    let int: i64 = value.cast::<PyInt>().ok()?.extract().ok()?;
    Some((tag, int as u64, Scalar::Int(int)))
}
