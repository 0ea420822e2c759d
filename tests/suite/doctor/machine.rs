//! A folder that poses as a machine, with fake libraries that the real loader loads.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value as Json;
use tempfile::TempDir;

use super::fake_library::{compiled, soname};
use crate::support::desk::Ran;
use crate::support::process::command;

pub const SYSTEM: &str = "usr/lib64";
pub const TOOLKIT: &str = "usr/local/cuda/lib64";
pub const DRIVER: &str = "550.54.15";

pub struct Machine {
    root: TempDir,
    variables: BTreeMap<&'static str, String>,
}

impl Machine {
    pub fn bare() -> Self {
        Self { root: TempDir::new().unwrap(), variables: BTreeMap::new() }
    }

    /// Only the driver, for CUDA 12.4.
    pub fn with_driver() -> Self {
        let module = format!(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {DRIVER}  Tue Mar  5 22:23:56 UTC 2024\nGCC version:  gcc version 12.2.0\n"
        );
        Self::bare().file("proc/driver/nvidia/version", &module).library(SYSTEM, "cuda", DRIVER).library(
            SYSTEM,
            "nvidia-ml",
            DRIVER,
        )
    }

    pub fn healthy() -> Self {
        Self::with_driver().toolkit(TOOLKIT, "12.4.5").cudnn(TOOLKIT, "9.12.0")
    }

    pub fn cudnn(self, folder: &str, version: &str) -> Self {
        let stems = [
            "cudnn",
            "cudnn_graph",
            "cudnn_engines_precompiled",
            "cudnn_engines_runtime_compiled",
            "cudnn_heuristic",
        ];
        stems.iter().fold(self, |machine, stem| machine.library(folder, stem, version))
    }

    pub fn toolkit(self, folder: &str, version: &str) -> Self {
        let machine = ["cublasLt", "cublas", "nvrtc", "nvrtc-builtins"]
            .iter()
            .fold(self, |machine, stem| machine.library(folder, stem, version));
        machine.file(&format!("{folder}/../include/cuda_fp16.h"), "")
    }

    pub fn library(self, folder: &str, stem: &str, version: &str) -> Self {
        self.library_without(folder, stem, version, "nothing")
    }

    /// Writes `libSTEM.so.VERSION`, and the link to it that programs ask for. In a wheel there is only the short name.
    pub fn library_without(self, folder: &str, stem: &str, version: &str, symbol: &str) -> Self {
        let link = soname(stem, version);
        let name = format!("lib{stem}.so.{version}");
        let folder = PathBuf::from(self.path(folder));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(&name), compiled(stem, version, symbol)).unwrap();
        drop(fs::remove_file(folder.join(&link)));
        let is_wheel = folder.ancestors().any(|folder| folder.ends_with("nvidia"));
        if is_wheel {
            fs::rename(folder.join(name), folder.join(link))
        } else {
            std::os::unix::fs::symlink(name, folder.join(link))
        }
        .unwrap();
        self
    }

    pub fn remove(self, folder: &str, stem: &str) -> Self {
        let files = fs::read_dir(self.path(folder)).unwrap().flatten();
        files
            .filter(|file| file.file_name().to_string_lossy().starts_with(&format!("lib{stem}.so")))
            .for_each(|file| fs::remove_file(file.path()).unwrap());
        self
    }

    pub fn file(self, path: &str, text: &str) -> Self {
        let path = PathBuf::from(self.path(path));
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        self
    }

    /// A `~` stands for the machine's root, here and in expected words.
    pub fn set(mut self, variable: &'static str, value: &str) -> Self {
        self.variables.insert(variable, self.expand(value));
        self
    }

    pub fn path(&self, inner: &str) -> String {
        self.root.path().join(inner).display().to_string()
    }

    fn expand(&self, text: &str) -> String {
        text.replace("~/", &self.path(""))
    }

    pub fn telegpud(&self, arguments: &str) -> Command {
        let mut telegpud = command("telegpud");
        telegpud.env_clear().env("TELEGPU_ROOT", self.root.path()).envs(&self.variables);
        telegpud.args(self.expand(arguments).split_whitespace());
        telegpud
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.telegpud(arguments).output().unwrap().into()
    }

    pub fn doctor(&self, flags: &str) -> Report {
        Report::of(self.run(&format!("doctor --json {flags}")), self.path(""))
    }
}

pub struct Report {
    pub json: Json,
    root: String,
}

impl Report {
    /// Checks what holds for every report.
    pub fn of(ran: Ran, root: String) -> Self {
        let json: Json = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{}", ran.stderr));
        let report = Self { json, root };
        assert_eq!(
            ran.code,
            Some(report.findings().any(|finding| finding["severity"] == "error").into()),
            "{}",
            ran.stderr
        );
        assert!(report.findings().all(|finding| finding["remedy"].as_str().unwrap().len() > 10));
        report
    }

    fn findings(&self) -> impl Iterator<Item = &Json> {
        self.json["findings"].as_array().unwrap().iter()
    }

    /// `expected` is a severity and a code. The words stand in its message or its remedy.
    #[track_caller]
    pub fn has(&self, expected: &str, words: &[&str]) -> &Self {
        let text = |finding: &Json| {
            ["severity", "code", "message", "remedy"]
                .map(|key| finding[key].as_str().unwrap())
                .join(" ")
                .replace(&self.root, "~/")
        };
        let texts = Vec::from_iter(self.findings().map(text));
        let fits = |text: &String| {
            text.starts_with(&format!("{expected} ")) && words.iter().all(|word| text.contains(word))
        };
        assert!(texts.iter().any(fits), "no {expected} with {words:?} among {texts:#?}");
        self
    }

    /// The codes of all warnings and errors.
    #[track_caller]
    pub fn troubles(&self, expected: &[&str]) -> &Self {
        let codes = Vec::from_iter(
            self.findings().filter(|finding| finding["severity"] != "info").map(|finding| &finding["code"]),
        );
        assert_eq!(codes, expected, "{:#}", self.json["findings"]);
        self
    }

    /// That finding, and no other trouble.
    #[track_caller]
    pub fn only(&self, expected: &str, words: &[&str]) -> &Self {
        self.has(expected, words)
            .troubles(&Vec::from_iter(expected.strip_prefix("error ").or(expected.strip_prefix("warning "))))
    }

    pub fn library(&self, name: &str) -> &Json {
        self.json["libraries"].as_array().unwrap().iter().find(|library| library["name"] == name).unwrap()
    }

    pub fn stage(&self, device: usize, name: &str) -> &Json {
        self.json["devices"][device]["stages"]
            .as_array()
            .unwrap()
            .iter()
            .find(|stage| stage["name"] == name)
            .unwrap()
    }

    /// The first letter of each stage's verdict.
    pub fn verdicts(&self, device: usize) -> String {
        self.json["devices"][device]["stages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|stage| &stage["verdict"].as_str().unwrap()[..1])
            .collect()
    }
}

pub const ALL_PASSED: &str = "ppppppppppppp";
pub const ALL_BUT_CUDNN: &str = "pppppppppppsp";
