//! What must be known of a device to compile for it.

use super::faults::Faults;
use super::tiling::Api;

/// The card and the library that plans are compiled for.
#[derive(Clone)]
pub struct Target {
    pub sm: i32,
    pub multiprocessors: u64,
    pub api: Api,
    pub faults: Faults,
}
