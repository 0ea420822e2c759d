//! A recorded function that is launched again with other arguments.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use telegpu_graph::{Result, TensorSpec, refuse};

use crate::array::{Array, Operand, Storage};
use crate::program::{Call, Id, Kind, Source, Value, does_nothing};
use crate::tape::Tape;

pub struct Frozen {
    call: Call,
    /// The position of each argument among the call's inputs.
    parameters: Vec<usize>,
    /// What each of the call's inputs is.
    origins: Vec<Origin>,
    specs: Vec<TensorSpec>,
    live: Vec<Id>,
    /// The storages that the function made and that outlived it. Their outputs stand behind those of its results.
    leftovers: Vec<Weak<Storage>>,
}

enum Origin {
    Argument(usize),
    Bound(Operand),
}

impl Frozen {
    pub fn new(tape: Tape) -> Self {
        let parameters = tape.parameters.clone();
        let leftovers = tape.made_storages();
        let call = tape.finish();
        let arguments = HashMap::from_iter(parameters.iter().copied().zip(0..));
        let storages =
            HashMap::from_iter(call.kept.iter().map(|storage| (storage.memory.address(), storage)));
        let origin = |(position, source): (usize, &Source)| match (arguments.get(&position), source) {
            (Some(&argument), _) => Origin::Argument(argument),
            (None, Source::Host(values)) => Origin::Bound(Operand::Host(values.clone())),
            (None, Source::Memory(memory)) => {
                Origin::Bound(Operand::Array(Array::of(storages[&memory.address()].clone())))
            }
        };
        let origins = call.inputs.iter().enumerate().map(origin).collect();
        let is_parameter = |value: &&Value| matches!(value.kind, Kind::Input(position, _) if arguments.contains_key(&position));
        let specs = call.program.values.iter().filter(is_parameter).map(|value| value.spec.clone()).collect();
        let live = call
            .program
            .live_values()
            .into_iter()
            .zip(0..)
            .filter_map(|(is_live, id)| is_live.then_some(id))
            .collect();
        Self {
            call,
            parameters,
            origins,
            specs,
            live,
            leftovers: leftovers.iter().map(Arc::downgrade).collect(),
        }
    }

    /// Gives the type and the shape of each argument.
    pub fn specs(&self) -> &[TensorSpec] {
        &self.specs
    }

    /// Records the function's operations on another tape, and returns its results. It reads its arguments before it writes any.
    pub fn inline(&self, tape: &mut Tape, arguments: &[Operand]) -> Result<Vec<Array>> {
        let program = &self.call.program;
        if program.has_own_effects || !arguments.iter().map(Operand::spec).eq(&self.specs) {
            refuse!(
                InvalidRequest,
                "the function was recorded for other arguments, or needs a launch of its own"
            );
        }
        let operand = |id: Id| match &program.values[id].kind {
            &Kind::Input(position, _) => Some(match &self.origins[position] {
                &Origin::Argument(argument) => &arguments[argument],
                Origin::Bound(operand) => operand,
            }),
            _ => None,
        };
        let mut ids = vec![0; program.values.len()];
        for &id in &self.live {
            let value = &program.values[id];
            ids[id] = match (&value.kind, operand(id)) {
                // Even within a frozen function, the number may be another at the next recording.
                (_, Some(Operand::Host(number))) if value.spec.shape().is_empty() => {
                    tape.push(value.spec.clone(), Kind::Number(number.clone()), [])
                }
                (_, Some(given)) => tape.read(given)?,
                (Kind::Store(part), _) => {
                    let Some(Operand::Array(target)) = operand(value.operand(0)) else {
                        refuse!(
                            InvalidRequest,
                            "the function overwrites an argument that is not on the device"
                        );
                    };
                    let mut new = ids[value.operand(1)];
                    if let Some(part) = part {
                        let old = tape.read(&Operand::Array(target.clone()))?;
                        new = tape.push(value.spec.clone(), Kind::Scatter(part.clone()), [old, new]);
                    }
                    tape.write_value(target, new)?;
                    new
                }
                _ => {
                    let mut copy = value.clone();
                    copy.operands.iter_mut().flatten().for_each(|operand| *operand = ids[*operand]);
                    tape.values.push(copy);
                    tape.values.len() - 1
                }
            };
        }
        let (results, leftovers) = program.outputs.split_at(program.outputs.len() - self.leftovers.len());
        for (&output, storage) in leftovers.iter().zip(&self.leftovers) {
            if let Some(storage) = storage.upgrade() {
                tape.renew(storage, ids[output])?;
            }
        }
        Ok(results.iter().map(|&output| tape.array_of(ids[output])).collect())
    }

    /// Lists the positions of the arguments that it overwrites.
    pub fn written_arguments(&self) -> impl Iterator<Item = usize> {
        (0..self.parameters.len())
            .filter(|&argument| self.call.program.written.contains(&self.parameters[argument]))
    }

    /// The program was recorded for arguments that share no memory, so it would not see a write under another name.
    pub(crate) fn check(&self, arguments: &[Operand], owner: u64) -> Result<()> {
        if self.call.is_empty() {
            return Err(does_nothing());
        }
        if arguments.len() != self.parameters.len() {
            refuse!(
                InvalidRequest,
                "the function takes {} tensors, not {}",
                self.parameters.len(),
                arguments.len()
            );
        }
        let arrays = self.parameters.iter().zip(arguments).filter_map(|(&input, argument)| match argument {
            Operand::Array(array) => Some((input, array)),
            Operand::Host(_) => None,
        });
        arrays.clone().try_for_each(|(_, array)| array.check_owner(owner))?;
        let written = &self.call.program.written;
        if written.is_empty() {
            return Ok(());
        }
        let mut addresses = Vec::from_iter(self.call.inputs.iter().map(|source| match source {
            Source::Memory(memory) => memory.address(),
            Source::Host(_) => 0,
        }));
        for (input, array) in arrays {
            addresses[input] = array.storage.memory.address();
            if written.binary_search(&input).is_ok() {
                array.check_writable()?;
            }
        }
        let mut uses = HashMap::<usize, usize>::default();
        addresses.iter().for_each(|&address| *uses.entry(address).or_default() += 1);
        if written.iter().any(|&input| uses[&addresses[input]] > 1) {
            refuse!(
                DataRace,
                "the frozen function's state is also another input, or shares its memory with one; take the view inside the function, or give each its own tensor"
            );
        }
        Ok(())
    }

    /// Returns the call for arguments that are no views, with its results.
    pub(crate) fn bind(&self, arguments: &[Operand], owner: u64) -> (Call, Vec<Array>) {
        let mut call = self.call.clone();
        for (&input, argument) in self.parameters.iter().zip(arguments) {
            call.inputs[input] = Source::of(argument);
            if let Operand::Array(array) = argument {
                call.kept.push(array.storage.clone());
            }
        }
        let program = &call.program;
        let results = program
            .outputs
            .iter()
            .map(|&output| Array::new(program.values[output].spec.clone(), owner, true));
        let results = Vec::from_iter(results);
        call.outputs = results.iter().map(|result| result.storage.memory.clone()).collect();
        (call, results)
    }
}
