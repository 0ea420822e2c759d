//! The command's memory while it multiplies from a large file into another.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::memory::status_mib;
use crate::process::command;
use crate::{Bench, report};

const COLUMNS: usize = 128;
const ROWS: usize = (2 << 30) / size_of::<f32>() / COLUMNS;

pub fn run(bench: &Bench) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (name, rows) in [("a.npy", ROWS), ("b.npy", COLUMNS)] {
        let mut file = File::create(folder.path().join(name))?;
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {COLUMNS})}}");
        file.write_all(&[b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes()].concat())?;
        let square = 0.5_f32.to_le_bytes().repeat(COLUMNS * COLUMNS);
        (0..rows / COLUMNS).try_for_each(|_| file.write_all(&square))?;
    }
    for (way, flags) in [("shared memory", &[][..]), ("TCP", &["--no-same-host"])] {
        let (mut telegpu, start, mut peak) = (command("telegpu"), Instant::now(), 0.0);
        telegpu
            .args(["gemm", "a.npy", "b.npy", "-o", "c.npy", "--server", &bench.daemon.address])
            .args(flags);
        let mut telegpu = telegpu.current_dir(&folder).spawn()?;
        while telegpu.try_wait()?.is_none() {
            peak = status_mib(telegpu.id(), "VmHWM:").unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(2));
        }
        ensure!(telegpu.wait()?.success(), "the command failed");
        let measured = format!("{peak:.0} MiB at most, in {:.1?}", start.elapsed());
        report(
            &format!("the command's memory, from a 2 GiB .npy into another, by {way}"),
            measured,
            "< 300 MiB",
            peak < 300.0,
        );
    }
    Ok(())
}
