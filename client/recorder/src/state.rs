//! What a recorder keeps under its lock, and the sending of its tape.

use telegpu_client::Client;
use telegpu_graph::Error;

use crate::array::Array;
use crate::aside::{Aside, Constants};
use crate::cuts::Cuts;
use crate::flights::Flights;
use crate::manner::Manner;
use crate::tape::{Purpose, Tape};

pub(crate) struct State {
    pub tape: Tape,
    pub cuts: Cuts,
    pub flights: Flights,
    pub constants: Constants,
    /// This counts the recordings, so that the timer can tell whether there were any.
    pub recordings: u64,
    pub is_watched: bool,
    pub ending: Option<Error>,
}

/// What the caller does once the tape has been sent.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Next {
    GoesOn,
    /// It sends a launch of its own.
    Launches,
    /// It sends a command that cannot run again, so no launch may be in flight.
    Commits,
    Waits,
}

impl State {
    pub fn new(client: Client, manner: Manner, owner: u64) -> Self {
        Self {
            tape: Tape::new(Purpose::Plain, owner),
            cuts: Cuts::default(),
            flights: Flights::new(client, manner),
            constants: Constants::default(),
            recordings: 0,
            is_watched: false,
            ending: None,
        }
    }

    /// Only in training does nothing but a tape write an array. And without a step under way, there is nothing to pass.
    pub fn aside(&mut self, arrays: &[Array]) -> Option<Aside> {
        let [array] = arrays else { return None };
        let is_worthwhile = self.flights.manner == Manner::Training && self.flights.is_guarding;
        (is_worthwhile && self.ending.is_none()).then(|| self.tape.aside(array, true))?
    }

    /// Returns `false` if the oldest flight must end first.
    pub fn try_to_send(&mut self, next: Next, owner: u64) -> bool {
        if self.tape.values.is_empty() {
            self.tape.update = None;
        } else {
            if !self.flights.has_room() {
                return false;
            }
            let uploaded_bytes = self.cuts.uploaded_bytes;
            self.cuts.restart(&self.tape.values);
            let call = std::mem::replace(&mut self.tape, Tape::new(Purpose::Plain, owner)).finish();
            if !call.is_empty() {
                let values = call.program.values.len();
                let graphs = self.flights.graphs.created;
                self.flights.send_plain(call, matches!(next, Next::Waits | Next::Commits));
                self.flights.note_uploads(uploaded_bytes);
                self.cuts.note_launch(values, self.flights.graphs.created > graphs);
            }
        }
        match next {
            Next::GoesOn | Next::Waits => true,
            Next::Launches => self.flights.has_room(),
            Next::Commits => self.flights.is_empty(),
        }
    }
}
