//! The rules for NVIDIA's driver.

use telegpu_cuda::libraries::{Library, LibraryFile, Origin};

use crate::facts::{Facts, few};
use crate::probe::NvmlFailure;
use crate::{Code, Finding, Severity};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const RELOAD: &str = "Reboot, or stop all that uses the GPU and run `sudo rmmod nvidia_uvm nvidia_drm nvidia_modeset nvidia && sudo modprobe nvidia`";

/// Returns the first cause that keeps the driver from offering a device.
pub fn blocker(facts: &Facts) -> Option<Finding> {
    let (Some(file), Some(probed)) = (facts.used(Library::Driver), &facts.driver) else {
        return Some(absence(facts));
    };
    let path = file.path.display();
    let driver = match probed {
        Ok(driver) => driver,
        Err(probe_failure) => {
            return Some(super::advice::probe_failure(
                &format!("the driver at {path}"),
                probe_failure,
                Severity::Error,
            ));
        }
    };
    let unusable = |problem: String| {
        let remedy = format!(
            "Remove it{}. If there is no other: {}",
            if file.origin == Origin::System { "" } else { ", or take its folder off the search path" },
            how_to_install(facts)
        );
        Some(Code::DRIVER_UNUSABLE.error(format!("{problem}, so it is not a working driver"), remedy))
    };
    if let Some(error) = &driver.load_error {
        return unusable(error.clone());
    }
    if let Some(symbol) =
        driver.missing.iter().find(|symbol| ["cuDriverGetVersion", "cuInit"].contains(&symbol.as_str()))
    {
        return unusable(format!("{path} lacks {symbol}"));
    }
    let lacks = || unusable(format!("{path} lacks {}", few(&driver.missing)));
    match (&driver.refusal, &driver.cuda) {
        (Some((34, _)), _) => Some(Code::DRIVER_IS_STUB.error(
            format!("{path} is the toolkit's stub, which is only for linking, and it comes before any driver (error 34)"),
            format!("Take {} off the loader's path, or remove that file", file.path.with_file_name("").display()),
        )),
        (Some(_), _) if wsl_shadow(facts, Severity::Error).is_some() => wsl_shadow(facts, Severity::Error),
        (_, Some(cuda)) if cuda.major() < Some(12) => Some(Code::DRIVER_TOO_OLD.error(
            format!("the driver at {path} runs CUDA up to {cuda}, and telegpu needs 12.0"),
            if facts.host.is_wsl { "Upgrade the NVIDIA driver in Windows" } else { "Upgrade the machine's NVIDIA driver to version 525 or later" },
        )),
        // Error 500 is the driver's code for a missing function.
        (Some((500, _)), _) | (None, _) if !driver.missing.is_empty() => lacks(),
        (Some((status, text)), _) => Some(refusal(facts, file, *status, text)),
        (None, _) => driver.cards.is_empty().then(|| no_device(facts, "it counts none")),
    }
}

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let Some(driver) = facts.driver().filter(|_| blocker(facts).is_none()) else { return Vec::new() };
    let cut = facts.host.variable(VISIBLE).filter(|value| value.split_terminator(',').count() > driver.cards.len()).map(|value| {
        let message = format!("{VISIBLE} is {value:?}, but the driver sees only the first {}: it stops at an entry that names no card", driver.cards.len());
        Code::DEVICES_HIDDEN.warning(message, how_to_name_cards(facts))
    });
    let is_mismatched = facts.nvml().is_some_and(|nvml| nvml.failure == Some(NvmlFailure::Mismatch));
    let mismatch = facts
        .used(Library::Nvml)
        .filter(|_| is_mismatched)
        .map(|nvml| mismatch(facts, nvml, Severity::Warning, "NVML refuses to start"));
    [cut, mismatch, wsl_shadow(facts, Severity::Warning)].into_iter().flatten().collect()
}

fn absence(facts: &Facts) -> Finding {
    let host = &facts.host;
    let toolkit = host.toolkit.as_ref().map(|home| home.display().to_string());
    let toolkit = toolkit
        .or(facts.used(Library::Cublas).map(|cublas| cublas.path.with_file_name("").display().to_string()));
    let aside = toolkit
        .map_or(String::new(), |home| format!("; the CUDA toolkit at {home} does not contain the driver"));
    let remedy = how_to_install(facts);
    match &host.nvidia_evidence {
        Some(evidence) => Code::DRIVER_NOT_FOUND
            .error(format!("the driver's libcuda.so.1 is missing, although {evidence}{aside}"), remedy),
        None if !aside.is_empty() => Code::DRIVER_NOT_FOUND.info(
            format!("the driver's libcuda.so.1 is missing, and no NVIDIA card shows{aside}"),
            format!("If there is a card: {remedy}"),
        ),
        None => Code::NO_NVIDIA.info(
            "this machine has no NVIDIA card or driver, so a server computes on the CPU",
            format!("If there should be a card: {remedy}"),
        ),
    }
}

fn how_to_install(facts: &Facts) -> &'static str {
    match (facts.host.is_container, facts.host.is_wsl) {
        (true, _) => {
            "Start the container with `--gpus all`, or request nvidia.com/gpu in Kubernetes; its host needs the driver and the NVIDIA Container Toolkit. Do not install a driver in the image"
        }
        (_, true) => {
            "Install the NVIDIA driver in Windows, then run `wsl --shutdown`. WSL needs no Linux driver, so remove any that it has"
        }
        _ => "Install your distribution's NVIDIA driver, version 525 or later, and reboot",
    }
}

pub fn refusal(facts: &Facts, file: &LibraryFile, status: u32, text: &str) -> Finding {
    let path = file.real_path.display();
    let module = facts.host.kernel_module.clone().unwrap_or_default();
    let differs = facts.host.kernel_module.is_some()
        && file.named_version().major() > Some(1)
        && file.named_version() != module;
    match status {
        100 | 101 => no_device(facts, &format!("error {status}")),
        802 => Code::FABRIC_MANAGER_DOWN.error(
            "the driver waits for the fabric manager, which cards joined by NVSwitch need (error 802)",
            on_the_host(facts, "Run `sudo systemctl enable --now nvidia-fabricmanager`. Its version must equal the driver's"),
        ),
        803 => mismatch(facts, file, Severity::Error, "error 803"),
        // After a driver upgrade without a reboot, the new library also reports 804, as a compatibility package would.
        804 if differs && !file.real_path.to_string_lossy().contains("compat") => mismatch(facts, file, Severity::Error, "error 804, as from a compatibility package; if it is one, remove it"),
        804 => Code::COMPAT_UNSUPPORTED.error(
            format!("{path} is from a forward-compatibility package, which this card does not support (error 804); the kernel module is {module}"),
            "Remove the cuda-compat package or take it off the loader's path, or upgrade the driver",
        ),
        999 => Code::UVM_BROKEN.error(
            "the driver fails with error 999, as it does after the machine was suspended, or when /dev/nvidia-uvm is missing",
            if facts.host.is_wsl { "Run `wsl --shutdown` in Windows, or reboot".to_owned() } else { on_the_host(facts, "Stop all that uses the GPU, and run `sudo rmmod nvidia_uvm; sudo modprobe nvidia_uvm`, or reboot") },
        ),
        _ => Code::DRIVER_INIT_FAILED.error(format!("{text}, with the driver at {path}"), "Check that `nvidia-smi` works, and look in `dmesg`"),
    }
}

/// Says that a remedy is for the host if this is a container, which can neither load modules nor start the
/// machine's services.
fn on_the_host(facts: &Facts, remedy: &str) -> String {
    let place = if facts.host.is_container { "This is for the container's host. " } else { "" };
    format!("{place}{remedy}")
}

fn mismatch(facts: &Facts, file: &LibraryFile, severity: Severity, symptom: &str) -> Finding {
    let library = Some(file.named_version()).filter(|version| version.0.len() > 1).unwrap_or_default();
    let path = file.real_path.display();
    let module = facts.host.kernel_module.clone().unwrap_or_default();
    let message =
        format!("the loaded kernel module is {module}, and the library {path} is {library} ({symptom})");
    let remedy = if facts.host.is_container {
        format!(
            "Remove any driver or cuda-compat package from the image. If the host's driver was upgraded, then on the host: {RELOAD}"
        )
    } else {
        RELOAD.to_owned()
    };
    Code::DRIVER_VERSION_MISMATCH.at(severity, message, remedy)
}

fn no_device(facts: &Facts, symptom: &str) -> Finding {
    // A value of 0 cannot be the cause, since it names a card whenever there is any.
    match facts.host.variable(VISIBLE).filter(|&value| value != "0") {
        Some(value) => {
            let effect = if value.is_empty() { "which hides every card" } else { "which names no card that the driver can use" };
            Code::DEVICES_HIDDEN.error(format!("{VISIBLE} is {value:?}, {effect} ({symptom})"), how_to_name_cards(facts))
        }
        None => Code::NO_DEVICE.error(
            format!("the driver finds no card ({symptom})"),
            if facts.host.is_container || facts.host.is_wsl { how_to_install(facts) } else { "Check that `nvidia-smi` lists one. If not, run `sudo modprobe nvidia`, and look in `dmesg`; Secure Boot may refuse the module" },
        ),
    }
}

fn how_to_name_cards(facts: &Facts) -> String {
    let uuids = Vec::from_iter(
        facts.nvml().into_iter().flat_map(|nvml| &nvml.cards).map(|card| card.listed_as.clone()),
    );
    let known = if uuids.is_empty() { String::new() } else { format!(". This machine has {}", few(&uuids)) };
    format!(
        "Unset it, or list numbers from 0, UUIDs (GPU-…) or MIG names (MIG-…), as `nvidia-smi -L` shows them{known}"
    )
}

fn wsl_shadow(facts: &Facts, severity: Severity) -> Option<Finding> {
    let is_windows = |file: &&LibraryFile| {
        file.path.starts_with(&facts.host.wsl_folder) || file.real_path.starts_with(&facts.host.wsl_folder)
    };
    let used = facts.used(Library::Driver).filter(|used| facts.host.is_wsl && !is_windows(used))?;
    let windows = facts.inventory.of(Library::Driver).find(is_windows)?;
    Some(Code::WSL_DRIVER_SHADOWED.at(
        severity,
        format!("the Linux driver's {} shadows Windows's {}, which is the one that works under WSL", used.path.display(), windows.path.display()),
        "Remove the Linux driver's packages (nvidia-driver-*, libnvidia-compute-*, cuda-drivers) from WSL, then run `sudo ldconfig`",
    ))
}
