//! The driver and its cards, as far as they show without a context.

use std::path::Path;

use serde::{Deserialize, Serialize};
use telegpu_graph::Result;

use crate::api::{cu, fetch, take_driver_status};
use crate::driver::Card;
use crate::libraries::Version;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DriverFacts {
    pub load_error: Option<String>,
    pub missing: Vec<String>,
    /// The newest CUDA version that the driver runs.
    pub cuda: Option<Version>,
    /// The number and text of the error with which the driver refused to start.
    pub refusal: Option<(u32, String)>,
    pub cards: Vec<Result<CardFacts, String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CardFacts {
    pub name: String,
    pub uuid: String,
    /// The compute capability, such as 90.
    pub sm: i32,
    /// Whether only one process at a time may use the card.
    pub is_exclusive: bool,
}

impl CardFacts {
    /// The newest CUDA release that supports this card, if later ones do not.
    pub fn last_cuda(&self) -> Option<Version> {
        match self.sm {
            ..35 => Some(Version::of([10, 2])),
            35..50 => Some(Version::of([11, 8])),
            50..75 => Some(Version::of([12, 9])),
            _ => None,
        }
    }
}

impl DriverFacts {
    /// Returns the newest major version of CUDA that the driver and its cards all run. Cards that no supported CUDA
    /// runs on do not count.
    pub fn newest_usable_major(&self) -> Option<u32> {
        let of_cards = self.cards.iter().flatten().filter_map(|card| card.last_cuda()?.major());
        let of_driver = self.cuda.as_ref()?.major()?;
        Some(of_cards.filter(|&major| major >= 12).fold(of_driver, u32::min))
    }
}

/// Loads the driver and describes its cards. `begin` is called before each step, so that a crash can be traced to
/// one. The cards in `shunned` are not touched, and report the cause that is given there.
pub fn examine_driver(path: &Path, shunned: &[(u32, String)], mut begin: impl FnMut(&str)) -> DriverFacts {
    let mut facts = DriverFacts::default();
    begin("load");
    if let Err(error) = cu::LIBRARY.load(path) {
        return DriverFacts { load_error: Some(error.to_string()), ..facts };
    }
    facts.missing = cu::LIBRARY.missing(cu::SYMBOLS.iter().chain(cu::REQUIRED_BY_HAND));
    // SAFETY: the call writes the version.
    let version = unsafe { fetch("tell its version", |version| cu::cuDriverGetVersion(version)) };
    facts.cuda = version.as_ref().ok().map(|&version| Version::of_cuda(version as u32));
    begin("initialise");
    match version.and_then(|_| Card::count()) {
        Ok(count) => {
            facts.cards = (0..count)
                .map(|ordinal| {
                    begin(&format!("device {ordinal}"));
                    let cause =
                        shunned.iter().find(|&&(bad, _)| bad == ordinal).map(|(_, cause)| Err(cause.clone()));
                    cause.unwrap_or_else(|| describe(ordinal).map_err(|error| error.to_string()))
                })
                .collect()
        }
        Err(error) => facts.refusal = Some((take_driver_status().unwrap_or_default(), error.to_string())),
    }
    facts
}

fn describe(ordinal: u32) -> Result<CardFacts> {
    let card = Card::find(ordinal)?;
    Ok(CardFacts {
        name: card.name()?,
        uuid: card.uuid()?,
        sm: card.sm()?,
        is_exclusive: card.is_exclusive()?,
    })
}
