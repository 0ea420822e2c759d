//! A recorded function that is launched again with other arguments.

use foldhash::HashMap;
use telegpu_graph::{Result, refuse};

use crate::array::{Array, Operand};
use crate::program::{Call, Source, does_nothing};
use crate::tape::Tape;

pub struct Frozen {
    call: Call,
    /// The position of each argument among the call's inputs.
    parameters: Vec<usize>,
}

impl Frozen {
    pub fn new(tape: Tape) -> Result<Self> {
        let parameters = tape.parameters.clone();
        let call = tape.finish();
        if call.is_empty() {
            return Err(does_nothing());
        }
        Ok(Self { call, parameters })
    }

    /// Lists the positions of the arguments that it overwrites.
    pub fn written_arguments(&self) -> impl Iterator<Item = usize> {
        (0..self.parameters.len())
            .filter(|&argument| self.call.program.written.contains(&self.parameters[argument]))
    }

    /// The program was recorded for arguments that share no memory, so it would not see a write under another name.
    pub(crate) fn check(&self, arguments: &[Operand], owner: u64) -> Result<()> {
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
