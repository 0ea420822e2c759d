//! What the machine's files and variables tell.

use std::fs;
use std::path::PathBuf;

use telegpu_cuda::libraries::{Inventory, Library, Surroundings, Version};
use telegpu_ipc::PRECISION_OVERRIDES;

use super::hardware;

/// A report is pasted into public places, so only variables that are named here get into it.
const VARIABLES: &str = "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_HOME CUDA_PATH CUDA_MODULE_LOADING CUDA_LAUNCH_BLOCKING \
    CUDA_FORCE_PTX_JIT CUDA_DISABLE_PTX_JIT CUDA_CACHE_DISABLE CUDA_MPS_PIPE_DIRECTORY CUBLAS_WORKSPACE_CONFIG \
    NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES LD_LIBRARY_PATH LD_PRELOAD CONDA_PREFIX VIRTUAL_ENV TELEGPU_ROOT";

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub system: String,
    pub is_container: bool,
    pub is_wsl: bool,
    /// The folder in which Windows puts its driver's libraries under WSL.
    pub wsl_folder: PathBuf,
    pub kernel_module: Option<Version>,
    /// A clause that says why this machine seems to have a card.
    pub nvidia_evidence: Option<String>,
    pub toolkit: Option<PathBuf>,
    pub has_fp16_header: bool,
    pub variables: Vec<(String, String)>,
}

impl Host {
    pub fn read(surroundings: &Surroundings, inventory: &Inventory) -> Self {
        let text = |path| fs::read_to_string(surroundings.system(path)).unwrap_or_default();
        let release = text("/etc/os-release");
        let kernel = text("/proc/sys/kernel/osrelease");
        let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
        let toolkits = Vec::from_iter(surroundings.toolkits().into_iter().filter(|home| home.is_dir()));
        // An NVRTC from a Python wheel has its headers in another wheel, beside it.
        let homes = inventory.of(Library::Nvrtc).flat_map(|nvrtc| {
            ["..", "../../cuda_runtime", "../.."].map(|up| nvrtc.real_path.with_file_name("").join(up))
        });
        let names = VARIABLES.split_whitespace().chain(PRECISION_OVERRIDES);
        Self {
            system: format!(
                "{}, kernel {}, {}",
                name.trim_matches('"'),
                kernel.trim(),
                std::env::consts::ARCH
            ),
            is_container: is_container(surroundings),
            is_wsl: kernel.to_lowercase().contains("microsoft"),
            wsl_folder: surroundings.system("/usr/lib/wsl"),
            kernel_module: text("/proc/driver/nvidia/version")
                .split_whitespace()
                .find_map(|word| Version::parse(word).filter(|version| version.0.len() > 1)),
            nvidia_evidence: hardware::nvidia_evidence(surroundings),
            has_fp16_header: toolkits
                .iter()
                .cloned()
                .chain(homes)
                .any(|home| home.join("include/cuda_fp16.h").exists()),
            toolkit: toolkits.into_iter().next(),
            variables: names
                .filter_map(|name| Some((name.to_owned(), surroundings.variables.get(name)?.clone())))
                .collect(),
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }
}

fn is_container(surroundings: &Surroundings) -> bool {
    const FILES: [&str; 5] = [
        "/.dockerenv",
        "/run/.containerenv",
        "/run/systemd/container",
        "/.singularity.d",
        "/var/run/secrets/kubernetes.io",
    ];
    const RUNTIMES: [&str; 4] = ["kubepods", "containerd", "docker", "containers/storage"];
    // containerd leaves none of those files, but its name shows in the first process's cgroup or in the root's mount.
    let text = |path| fs::read_to_string(surroundings.system(path)).unwrap_or_default();
    let groups = text("/proc/1/cgroup");
    let mounts = text("/proc/self/mountinfo");
    let root_mounts = mounts.lines().filter(|mount| mount.split(' ').nth(4) == Some("/"));
    FILES.iter().any(|file| surroundings.system(file).exists())
        || surroundings.variables.contains_key("KUBERNETES_SERVICE_HOST")
        || groups.lines().chain(root_mounts).any(|line| RUNTIMES.iter().any(|runtime| line.contains(runtime)))
}
