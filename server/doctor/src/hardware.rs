//! Looks for signs of an NVIDIA card without loading any library.

use std::fs;
use std::path::Path;

use telegpu_cuda::libraries::Surroundings;

const NVIDIA_VENDOR: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";

/// Returns a clause that says why this machine seems to have a card.
pub fn nvidia_evidence(surroundings: &Surroundings) -> Option<String> {
    let driver_file = ["/proc/driver/nvidia/version", "/dev/nvidiactl"]
        .into_iter()
        .find(|path| surroundings.system(path).exists());
    driver_file
        .map(|path| format!("{path} exists"))
        .or_else(|| card_on_bus(&surroundings.system("/sys/bus/pci/devices")))
}

fn card_on_bus(devices: &Path) -> Option<String> {
    let card = fs::read_dir(devices).ok()?.flatten().find(|device| {
        let starts_with = |file, prefix| {
            fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(prefix))
        };
        starts_with("vendor", NVIDIA_VENDOR) && starts_with("class", DISPLAY_CLASS)
    })?;
    Some(format!("an NVIDIA card is on the PCI bus at {}", card.file_name().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nvidias_display_devices_count() {
        let bus = tempfile::tempdir().unwrap();
        let plug = |slot: &str, vendor: &str, class: &str| {
            let device = bus.path().join(slot);
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), vendor).unwrap();
            fs::write(device.join("class"), class).unwrap();
            card_on_bus(bus.path())
        };
        assert_eq!(plug("0000:00:02.0", "0x8086\n", "0x030000\n"), None);
        assert_eq!(plug("0000:00:03.0", "0x10de\n", "0x068000\n"), None);
        assert!(plug("0000:3b:00.0", "0x10de\n", "0x030200\n").unwrap().ends_with("0000:3b:00.0"));
    }
}
