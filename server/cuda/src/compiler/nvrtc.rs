//! NVRTC, loaded at run time.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use telegpu_graph::{Reason, Result, refuse};

use crate::api::{Status, fetch, rtc};
use crate::libraries::{Selection, Version, load_nvrtc};
use crate::probe::CompilerFacts;

const MAX_LOG_CHARACTERS: usize = 1500;

pub struct Compiler {
    options: Vec<CString>,
    target: i32,
    knows_the_card: bool,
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

/// Tries the loaded compiler out.
pub fn describe() -> CompilerFacts {
    let mut facts = CompilerFacts::default();
    let trial = abilities().and_then(|(version, targets)| {
        facts.targets = targets;
        Compiler::new(version, facts.targets.last().copied().unwrap_or_default(), false)?.warm_up()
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

impl Compiler {
    pub fn load(selection: &Selection, architecture: i32) -> Result<Self> {
        const REMEDY: &str = "`telegpu doctor` says how to mend that. Kernels in PTX need no compiler";
        let Some(path) = &selection.nvrtc else {
            refuse!(Unsupported, "the server has no NVRTC to compile CUDA C++ with. {REMEDY}");
        };
        let broken =
            |error| Reason::Unsupported.error(format!("the server's NVRTC does not work: {error}. {REMEDY}"));
        let (version, targets) = load_nvrtc(path).and_then(|()| abilities()).map_err(broken)?;
        let newest = selection.compile_target.map_or(architecture, |held| held.min(architecture));
        let Some(target) = targets.into_iter().rfind(|&target| target <= newest) else {
            refuse!(
                Unsupported,
                "NVRTC {}.{} no longer compiles for sm_{newest}; install an older one, or send PTX",
                version.0,
                version.1
            );
        };
        // A cubin needs nothing of the driver. For a newer card than the compiler knows, PTX has to do.
        let compiler = Self::new(version, target, target == architecture)?;
        compiler.warm_up().map(|_| compiler).map_err(broken)
    }

    fn new(version: (i32, i32), target: i32, knows_the_card: bool) -> Result<Self> {
        let mut options = vec![
            format!("--gpu-architecture={}_{target}", if knows_the_card { "sm" } else { "compute" }),
            "--std=c++17".to_owned(),
        ];
        options.extend((version >= (12, 9)).then(|| "--no-cache".to_owned()));
        Ok(Self {
            options: options.iter().map(|option| c_string(option)).collect::<Result<_>>()?,
            target,
            knows_the_card,
        })
    }

    /// Makes it open the files that it needs, while it still may.
    fn warm_up(&self) -> Result<Vec<u8>> {
        Ok(self.compile("__global__ void first() {}", ["first"])?.0)
    }

    pub fn output(&self) -> String {
        format!("{} for sm_{}", if self.knows_the_card { "a cubin" } else { "PTX" }, self.target)
    }

    /// The image, and the mangled form of each name. The program is left for the process's end to free.
    pub fn compile<const N: usize>(&self, source: &str, names: [&str; N]) -> Result<(Vec<u8>, [String; N])> {
        let (source, names) =
            (c_string(source)?, names.iter().map(|name| c_string(name)).collect::<Result<Vec<_>>>()?);
        let options = Vec::from_iter(self.options.iter().map(|option| option.as_ptr()));
        // SAFETY: every string ends in a NUL and outlives the calls, and each call writes its result.
        unsafe {
            let program = fetch("start", |program| {
                rtc::nvrtcCreateProgram(program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
            })?;
            names.iter().try_for_each(|name| {
                rtc::nvrtcAddNameExpression(program, name.as_ptr()).or_fail("take the entry's name")
            })?;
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
            let image = if self.knows_the_card {
                read(program, rtc::nvrtcGetCUBINSize, rtc::nvrtcGetCUBIN)
            } else {
                read(program, rtc::nvrtcGetPTXSize, rtc::nvrtcGetPTX)
            };
            Ok((image?, symbols))
        }
    }
}

/// # Safety
/// The program must be live, and `size` must measure what `get` writes.
unsafe fn read(
    program: nvrtcProgram,
    size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Result<Vec<u8>> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut bytes = vec![0_u8; fetch("give its result", |length| size(program, length))?];
        get(program, bytes.as_mut_ptr().cast()).or_fail("give its result").map(|()| bytes)
    }
}

/// The errors on one line, without the quoted source.
fn explain(log: &[u8]) -> telegpu_graph::Error {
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
