//! NVRTC, loaded at run time.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::ptr::null;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use serde::{Deserialize, Serialize};
use telegpu_graph::{Error, Reason, Result, refuse};

use crate::api::{Status, fetch, rtc};
use crate::libraries::{Selection, Version, load_nvrtc};

const MAX_LOG_CHARACTERS: usize = 1500;
/// A product and a sum must each round, so that fused work gives the same bits as unfused work.
const OWN_OPTION: &CStr = c"--fmad=false";

/// What the doctor learns about an NVRTC.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CompilerFacts {
    pub targets: Vec<i32>,
    /// This and `failure` come from compiling a trial kernel.
    pub ptx_version: Option<Version>,
    pub failure: Option<String>,
}

pub struct Nvrtc {
    /// Releases that report one version can still differ, so the file counts too.
    file: PathBuf,
    version: (i32, i32),
    options: Vec<CString>,
    target: i32,
    knows_the_card: bool,
}

pub struct Output<const N: usize> {
    pub image: Vec<u8>,
    pub ptx: Vec<u8>,
    /// The mangled form of each name that was asked for.
    pub symbols: [String; N],
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Reason::InvalidKernel.error("the code holds a NUL; remove it"))
}

/// The loaded compiler's version, and its targets in rising order.
fn abilities() -> Result<((i32, i32), Vec<i32>)> {
    let mut version = (0, 0);
    // SAFETY: each call writes its result, and the list has room for the count that it gave.
    unsafe {
        rtc::nvrtcVersion(&mut version.0, &mut version.1).or_fail("tell its version")?;
        let count = fetch("list its targets", |count| rtc::nvrtcGetNumSupportedArchs(count))?;
        let mut targets = vec![0; count.max(0) as usize];
        rtc::nvrtcGetSupportedArchs(targets.as_mut_ptr()).or_fail("list its targets")?;
        targets.sort();
        Ok((version, targets))
    }
}

/// Reports the loaded compiler's targets, and whether it can compile a trial kernel.
pub fn describe() -> CompilerFacts {
    let mut facts = CompilerFacts::default();
    let trial = abilities().and_then(|(version, targets)| {
        facts.targets = targets;
        Nvrtc::new(version, facts.targets.last().copied().unwrap_or_default(), false)?.warm_up()
    });
    match trial {
        Ok(ptx) => {
            facts.ptx_version = String::from_utf8_lossy(&ptx)
                .lines()
                .find_map(|line| Version::parse(line.strip_prefix(".version ")?.trim()))
        }
        Err(error) => facts.failure = Some(error.to_string()),
    }
    facts
}

impl Nvrtc {
    pub fn load(selection: &Selection, architecture: i32) -> Result<Self> {
        const REMEDY: &str = "`telegpud doctor` says how to mend that";
        let Some(path) = &selection.nvrtc else {
            refuse!(Unsupported, "the server has no NVRTC to compile kernels with. {REMEDY}");
        };
        let broken =
            |error| Reason::Unsupported.error(format!("the server's NVRTC does not work: {error}. {REMEDY}"));
        let (version, targets) = load_nvrtc(path).and_then(|()| abilities()).map_err(broken)?;
        let newest = selection.compile_target.map_or(architecture, |held| held.min(architecture));
        let Some(target) = targets.into_iter().rfind(|&target| target <= newest) else {
            refuse!(
                Unsupported,
                "NVRTC {}.{} no longer compiles for sm_{newest}; install an older one",
                version.0,
                version.1
            );
        };
        // A cubin needs nothing of the driver. For a newer card than the compiler knows, PTX has to do.
        let file = path.canonicalize().unwrap_or_else(|_| path.clone());
        let compiler = Self { file, ..Self::new(version, target, target == architecture)? };
        compiler.warm_up().map(|_| compiler).map_err(broken)
    }

    fn new(version: (i32, i32), target: i32, knows_the_card: bool) -> Result<Self> {
        let mut options = vec![
            format!("--gpu-architecture={}_{target}", if knows_the_card { "sm" } else { "compute" }),
            "--std=c++17".to_owned(),
        ];
        if version >= (12, 9) {
            options.push("--no-cache".to_owned());
        }
        Ok(Self {
            file: PathBuf::new(),
            version,
            options: options.iter().map(|option| c_string(option)).collect::<Result<_>>()?,
            target,
            knows_the_card,
        })
    }

    /// Compiles an empty kernel, so that NVRTC opens the files that it needs before the sandbox forbids that.
    fn warm_up(&self) -> Result<Vec<u8>> {
        Ok(self.compile("__global__ void first() {}", ["first"])?.image)
    }

    pub fn output(&self) -> String {
        format!("{} for sm_{}", if self.knows_the_card { "a cubin" } else { "PTX" }, self.target)
    }

    /// Whether our own kernels are compiled for sm_90a. Its matrix instructions were new in CUDA 12.0, so the first releases are not trusted with them.
    pub fn has_hopper_products(&self) -> bool {
        self.knows_the_card && self.target == 90 && self.version >= (12, 3)
    }

    /// Says all that an image depends on beside its source.
    pub fn identity(&self) -> String {
        let size = self.file.metadata().map(|metadata| metadata.len()).ok();
        format!("{:?} {size:?} {:?} {:?}", self.file, self.version, self.own_options())
    }

    fn own_options(&self) -> Vec<&CStr> {
        let mut options = self.options();
        if self.has_hopper_products() {
            options[0] = c"--gpu-architecture=sm_90a";
        }
        options.push(OWN_OPTION);
        options
    }

    /// The first option names the target.
    fn options(&self) -> Vec<&CStr> {
        self.options.iter().map(CString::as_c_str).collect()
    }

    /// Compiles a kernel of our own, so a failure is telegpu's fault and not the caller's.
    pub fn compile_own(&self, source: &str) -> Result<Vec<u8>> {
        let compiled = self.compile_with(source, [], &self.own_options());
        compiled.map(|output| output.image).map_err(|error| Error::internal(error.message()))
    }

    pub fn compile<const N: usize>(&self, source: &str, names: [&str; N]) -> Result<Output<N>> {
        self.compile_with(source, names, &self.options())
    }

    fn compile_with<const N: usize>(
        &self,
        source: &str,
        names: [&str; N],
        options: &[&CStr],
    ) -> Result<Output<N>> {
        let source = c_string(source)?;
        let names = names.iter().map(|name| c_string(name)).collect::<Result<Vec<_>>>()?;
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        // SAFETY: every string ends in a NUL and outlives the calls, and each call writes its result.
        unsafe {
            let program = fetch("start", |program| {
                rtc::nvrtcCreateProgram(program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
            })?;
            let _owner = Program(program);
            for name in &names {
                rtc::nvrtcAddNameExpression(program, name.as_ptr()).or_fail("take the entry's name")?;
            }
            match rtc::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()) {
                nvrtcResult::NVRTC_ERROR_COMPILATION => {
                    return Err(explain(&read(
                        program,
                        rtc::nvrtcGetProgramLogSize,
                        rtc::nvrtcGetProgramLog,
                    )?));
                }
                status => status.or_fail("compile")?,
            }
            let mut symbols = [const { String::new() }; N];
            for (symbol, name) in symbols.iter_mut().zip(&names) {
                let lowered = fetch("find the entry", |lowered| {
                    rtc::nvrtcGetLoweredName(program, name.as_ptr(), lowered)
                })?;
                *symbol = CStr::from_ptr(lowered).to_string_lossy().into_owned();
            }
            let ptx = read(program, rtc::nvrtcGetPTXSize, rtc::nvrtcGetPTX)?;
            let image = if self.knows_the_card {
                read(program, rtc::nvrtcGetCUBINSize, rtc::nvrtcGetCUBIN)?
            } else {
                ptx.clone()
            };
            Ok(Output { image, ptx, symbols })
        }
    }
}

struct Program(nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and not used again.
        unsafe { rtc::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// # Safety
/// The program must be live, and `size` must measure what `get` writes.
unsafe fn read(
    program: nvrtcProgram,
    size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Result<Vec<u8>> {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        let mut bytes = vec![0_u8; fetch("give its result", |length| size(program, length))?];
        get(program, bytes.as_mut_ptr().cast()).or_fail("give its result").map(|()| bytes)
    }
}

/// Puts the errors of NVRTC's log on one line, without the quoted source.
fn explain(log: &[u8]) -> Error {
    let log = String::from_utf8_lossy(log);
    let is_error = |line: &&str| {
        (line.contains("error") || line.contains("fatal")) && line.contains(':') && !line.starts_with(' ')
    };
    let (of_entry, of_code): (Vec<_>, Vec<_>) =
        log.lines().filter(is_error).partition(|line| line.starts_with("__nv_name_map"));
    let errors = match (of_code.is_empty(), of_entry.first()) {
        (true, Some(error)) => format!(
            "entry must name one __global__ function ({})",
            error.rsplit("error: ").next().unwrap_or_default()
        ),
        (true, None) => log.trim_end_matches('\0').replace('\n', " "),
        (false, _) => of_code.join("; "),
    };
    let remedy = if errors.contains("open source file") {
        ". A kernel cannot include files; paste in what it needs"
    } else {
        ""
    };
    Reason::InvalidKernel.error(format!(
        "the kernel does not compile: {}{remedy}",
        String::from_iter(errors.chars().take(MAX_LOG_CHARACTERS))
    ))
}
