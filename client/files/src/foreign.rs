//! Files that users bring, and that must be converted first.

use anyhow::{Result, bail};

pub const UNKNOWN: &str = "this is no .npy, .npz, .safetensors, Matrix Market or text file; convert it with numpy.save, or save text as UTF-8";
const PICKLE: &str = "this is a PyTorch file or another pickle, which could run code; convert it with safetensors.torch.save_file(torch.load(PATH), 'out.safetensors'), or one tensor with numpy.save";
const SPREADSHEET: &str = "this is a spreadsheet; save the sheet as CSV";
const COMPRESSED: &str = "of compressed files only gzip and .npz are read; unpack it, or pipe it in as -";
const R: &str = "this is an R file; save the matrix with write.csv";

const BY_START: [(&[u8], &str); 19] = [
    (b"version https://git-lfs", "this is a Git LFS pointer, not the data; run `git lfs pull`"),
    (
        b"MATLAB 5.0 MAT-file",
        "this is a MATLAB file; convert it with numpy.save('out.npy', scipy.io.loadmat(PATH)[NAME]), or with writematrix",
    ),
    (b"MATLAB 7.3 MAT-file", "this is a MATLAB file; convert it with writematrix"),
    (b"\x89HDF", "this is an HDF5 file; convert it with numpy.save('out.npy', h5py.File(PATH)[NAME])"),
    (b"PAR1", "this is a Parquet file; convert it with numpy.save('out.npy', pandas.read_parquet(PATH))"),
    (b"\x80\x02", PICKLE),
    (b"\x80\x03", PICKLE),
    (b"\x80\x04", PICKLE),
    (b"\x80\x05", PICKLE),
    (b"\xD0\xCF\x11\xE0", SPREADSHEET),
    (b"X\n\0\0", R),
    (b"RDX2\n", R),
    (b"RDX3\n", R),
    (b"BZh9", COMPRESSED),
    (b"\xFD7zXZ", COMPRESSED),
    (b"\x28\xB5\x2F\xFD", COMPRESSED),
    (b"\x1F\x8B", "it was compressed twice; unpack it once"),
    (b"<!DOCTYPE", "this is a web page, not the data; download the raw file"),
    (b"<html", "this is a web page, not the data; download the raw file"),
];

pub fn refuse(start: &[u8]) -> Result<()> {
    match BY_START.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, advice)) => bail!(*advice),
        None => Ok(()),
    }
}

/// Recognizes a foreign format by the names of a zip archive's members.
pub fn refuse_archive(members: &[String], is_named: bool) -> Result<()> {
    let has = |ending: &str| members.iter().any(|member| member.ends_with(ending));
    match () {
        () if has("data.pkl") => bail!(PICKLE),
        () if has("[Content_Types].xml") || has("content.xml") => bail!(SPREADSHEET),
        () if has("format.npy") && has("shape.npy") && !is_named => {
            bail!("this is a sparse matrix from scipy.sparse.save_npz; save it with scipy.io.mmwrite")
        }
        () if !has(".npy") && !members.is_empty() => {
            bail!("this zip archive holds no .npy file; unpack it, and name a file from it")
        }
        () => Ok(()),
    }
}
