//! Turns each stored tensor of a dataflow into a step, and gives it a buffer.
//!
//! It goes from the last node to the first. So a step can still ask for an earlier tensor to be stored, if it turns out
//! not to be readable in place, and a tensor that no step asks for is never computed.

mod calls;
mod expression;
mod nodes;
mod state;

pub use nodes::run;
pub use state::{Draft, Phase};
