//! Reads the cards' telemetry from NVML. Any single figure may be denied, as under MIG and WSL.

use std::path::Path;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NvmlFacts {
    pub failure: Option<NvmlFailure>,
    /// The driver's version, such as 550.54.15.
    pub driver_version: Option<String>,
    /// The cards are in NVML's order, which is not CUDA's. A card's MIG instances follow it.
    pub cards: Vec<Telemetry>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NvmlFailure {
    /// The library and the kernel module are of different versions.
    Mismatch,
    Other(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Telemetry {
    /// The UUID as CUDA's devices are described, which starts with `GPU-` even for a MIG instance.
    pub uuid: String,
    /// The UUID as `nvidia-smi -L` lists it, and as `CUDA_VISIBLE_DEVICES` takes it.
    pub listed_as: String,
    /// Free and total bytes.
    pub memory: Option<(u64, u64)>,
    pub load_percent: Option<u32>,
    pub celsius: Option<u32>,
    /// The power that the card draws, and its limit.
    pub watts: [Option<f64>; 2],
    pub throttling: Option<Vec<String>>,
    /// The corrected and the uncorrected errors since the driver was loaded.
    pub ecc_errors: [Option<u64>; 2],
    /// Each PCIe figure is given as its current value and its maximum.
    pub pcie_generation: [Option<u32>; 2],
    pub pcie_lanes: [Option<u32>; 2],
    /// The ids and names of the processes that compute on the card.
    pub processes: Vec<(u32, String)>,
}

/// The one reason for throttling that any card under load has.
const POWER_CAP: &str = "power cap";

impl Telemetry {
    /// Whether anything but its power cap slows the card down.
    pub fn is_throttled(&self) -> Option<bool> {
        self.throttling.as_ref().map(|reasons| reasons.iter().any(|reason| reason != POWER_CAP))
    }
}

pub fn examine_nvml(path: &Path) -> NvmlFacts {
    let examine = || {
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init()?;
        let cards = (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok());
        Ok(NvmlFacts {
            failure: None,
            driver_version: nvml.sys_driver_version().ok(),
            cards: cards.flat_map(|card| read_with_instances(&card)).collect(),
        })
    };
    examine().unwrap_or_else(|error| {
        let failure = match error {
            NvmlError::LibRmVersionMismatch => NvmlFailure::Mismatch,
            error => NvmlFailure::Other(error.to_string()),
        };
        NvmlFacts { failure: Some(failure), ..NvmlFacts::default() }
    })
}

/// CUDA knows a MIG instance by a UUID of its own. Its memory is its own too, and the other figures are its card's.
fn read_with_instances(card: &Device) -> Vec<Telemetry> {
    let Some(whole) = read(card) else { return Vec::new() };
    let instances = (0..card.mig_device_count().unwrap_or(0)).filter_map(|index| {
        let own = read(&card.mig_device_by_index(index).ok()?)?;
        Some(Telemetry {
            uuid: own.uuid.replacen("MIG-", "GPU-", 1),
            listed_as: own.listed_as,
            memory: own.memory,
            processes: own.processes,
            ..whole.clone()
        })
    });
    [whole.clone()].into_iter().chain(instances).collect()
}

fn read(card: &Device) -> Option<Telemetry> {
    let reasons = [
        (ThrottleReasons::SW_POWER_CAP, POWER_CAP),
        (ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN, "heat"),
        (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "the power supply"),
        (ThrottleReasons::HW_SLOWDOWN, "hardware slowdown"),
    ];
    let named = |now: ThrottleReasons| {
        reasons.iter().filter(|(flags, _)| now.intersects(*flags)).map(|(_, name)| name.to_string()).collect()
    };
    let name = |id| std::fs::read_to_string(format!("/proc/{id}/comm")).unwrap_or_default().trim().to_owned();
    let processes = card.running_compute_processes().unwrap_or_default().into_iter();
    let uuid = card.uuid().ok()?;
    Some(Telemetry {
        listed_as: uuid.clone(),
        uuid,
        memory: card.memory_info().ok().map(|memory| (memory.free, memory.total)),
        load_percent: card.utilization_rates().ok().map(|load| load.gpu),
        celsius: card.temperature(TemperatureSensor::Gpu).ok(),
        watts: [card.power_usage(), card.enforced_power_limit()]
            .map(|milliwatts| Some(f64::from(milliwatts.ok()?) / 1e3)),
        throttling: card.current_throttle_reasons().ok().map(named),
        ecc_errors: [MemoryError::Corrected, MemoryError::Uncorrected]
            .map(|kind| card.total_ecc_errors(kind, EccCounter::Volatile).ok()),
        pcie_generation: [card.current_pcie_link_gen().ok(), card.max_pcie_link_gen().ok()],
        pcie_lanes: [card.current_pcie_link_width().ok(), card.max_pcie_link_width().ok()],
        processes: processes.map(|process| (process.pid, name(process.pid))).collect(),
    })
}
