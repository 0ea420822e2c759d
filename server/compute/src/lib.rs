//! Turns a graph into a plan, and says what a back end must do to run one. Holds the CPU back end.

mod backend;
pub mod cpu;
mod device;
mod ledger;
pub mod plan;
pub mod rig;

pub use backend::{Backend, BadIndex, Bindings, Buffer, Compiled, Finished, KernelImage, Work};
pub use device::{DeviceInfo, MemoryReport, Rates};
pub use ledger::{Charge, Ledger, Quota};
