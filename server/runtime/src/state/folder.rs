//! The files of the state folder, and the order of writing that makes a crash harmless.
//!
//! A lease's tensors are synced before its record is renamed into place, and the record is removed before the lease
//! takes another command. So a record that exists is whole and current, and tensors without one are of no use.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use telegpu_graph::{Error, Result, Size};

use super::record::Record;
use super::tensor_file::{TensorFile, TensorWriter, damaged, name_of, unreadable, unwritable};

const VERSION: &str = "1";
const KEY_LENGTH: usize = 16;
/// Tensors leave this much of the disk free, so that their records still find room.
const SPARE_DISK_BYTES: u64 = 1 << 20;

pub struct StateFolder {
    root: PathBuf,
    leases: PathBuf,
    /// This is the folder of leases. Its lock keeps a second server out.
    locked: File,
}

/// The files of one lease, as a start finds them.
pub struct Found {
    pub key: String,
    /// This is `None` if the server ended before the lease was saved, or after it had gone on.
    pub record: Option<PathBuf>,
    pub others: Vec<PathBuf>,
}

/// The files that a record names, each with its length.
pub type NamedFiles = HashMap<String, (Arc<TensorFile>, u64)>;

/// Returns the start of the names of a lease's files. It is half of the lease's id, so the names give no access.
pub fn key_of(lease_id: &str) -> &str {
    lease_id.get(..KEY_LENGTH).unwrap_or(lease_id)
}

impl StateFolder {
    /// Opens the folder for this server alone, and makes it if it is missing.
    pub fn open(root: &Path) -> anyhow::Result<Arc<Self>> {
        Self::try_open(root).with_context(|| format!("cannot use the state folder {}", root.display()))
    }

    fn try_open(root: &Path) -> anyhow::Result<Arc<Self>> {
        let has_version = Self::check_version(root)?;
        let private_folder = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        private_folder(root)?;
        // A folder that holds other things keeps its mode, and a volume's root may not be ours to change.
        if root.read_dir()?.next().is_none() {
            drop(fs::set_permissions(root, Permissions::from_mode(0o700)));
        }
        let leases = root.join("leases");
        private_folder(&leases)?;
        let locked = File::open(&leases)?;
        ensure!(
            locked.metadata()?.uid() == rustix::process::geteuid().as_raw(),
            "it belongs to another account; run the server as that account, or change the folder's owner"
        );
        locked.set_permissions(Permissions::from_mode(0o700))?;
        match locked.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                bail!("another server is using it; give each server its own")
            }
            outcome => outcome?,
        }
        if !has_version {
            write_whole(&root.join("version"), format!("{VERSION}\n").as_bytes())?;
            File::open(root)?.sync_all()?;
        }
        Ok(Arc::new(Self { root: root.to_owned(), leases, locked }))
    }

    /// Fails if the folder is of a format that this release cannot read. Returns whether it has been used before.
    pub fn check_version(root: &Path) -> anyhow::Result<bool> {
        let path = root.join("version");
        match fs::read_to_string(&path) {
            Ok(version) if version.trim() == VERSION => Ok(true),
            Ok(version) if version.trim().parse::<u32>().is_ok() => bail!(
                "{} does not say {VERSION}, which is the version that this release reads; upgrade telegpud",
                path.display()
            ),
            Ok(_) => bail!(
                "{} is damaged, since it holds no number; write {VERSION} to it, unless a later release has used the folder",
                path.display()
            ),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Returns the path of the usage database, which exists and is private by then.
    pub(super) fn usage_file(&self) -> io::Result<PathBuf> {
        let path = self.root.join("usage.sqlite");
        let file = File::options().create(true).append(true).mode(0o600).open(&path)?;
        file.set_permissions(Permissions::from_mode(0o600)).map(|()| path)
    }

    pub(crate) fn create_tensor_file(&self, key: &str, length: u64) -> Result<TensorWriter> {
        let path = self.leases.join(format!("{key}-{:016x}.tensors", rand::random::<u64>()));
        let disk = rustix::fs::fstatvfs(&self.locked).map_err(|error| unwritable(&path, error))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        if free < length + SPARE_DISK_BYTES {
            return Err(unwritable(&path, format_args!("the disk is full: it has {} free", Size(free))));
        }
        let open = File::options().write(true).create_new(true).mode(0o600).open(&path);
        let open = open.map_err(|error| unwritable(&path, error))?;
        TensorWriter::new(path, open, length)
    }

    fn record_path(&self, key: &str) -> PathBuf {
        self.leases.join(format!("{key}.lease"))
    }

    pub(crate) fn write_record(&self, record: &Record) -> Result<()> {
        let path = self.record_path(key_of(&record.lease_id));
        // The first sync makes the tensors' names last, so that no record outlives them.
        let written = self.locked.sync_all().and_then(|()| write_whole(&path, &record.to_bytes()));
        written.and_then(|()| self.locked.sync_all()).map_err(|error| unwritable(&path, error))
    }

    /// Leaves the cause for the next start, which tells the lease's client. The log has it too, so a failure is ignored.
    pub(crate) fn note_loss(&self, key: &str, cause: &str) {
        drop(write_whole(&self.leases.join(format!("{key}.lost")), cause.as_bytes()));
    }

    pub(crate) fn remove_record(&self, key: &str) -> Result<()> {
        let path = self.record_path(key);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => self.locked.sync_all(),
        }
        .map_err(|error| unwritable(&path, error))
    }

    /// Lists the leases that have files. Any file of another name is left alone.
    pub(crate) fn find_leases(&self) -> io::Result<Vec<Found>> {
        let mut leases = BTreeMap::new();
        for entry in self.leases.read_dir()? {
            let path = entry?.path();
            let key = key_of(&name_of(&path)).to_owned();
            if key.len() != KEY_LENGTH || !key.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                continue;
            }
            let found =
                leases.entry(key.clone()).or_insert_with(|| Found { key, record: None, others: Vec::new() });
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("lease") => found.record = Some(path),
                Some("tensors" | "new" | "lost") => found.others.push(path),
                _ => {}
            }
        }
        Ok(leases.into_values().collect())
    }
}

impl Found {
    /// Reads the record, and returns it with the files that it names. The lease's other files are removed.
    pub fn read(&self, path: &Path) -> Result<(Record, NamedFiles)> {
        let bytes = fs::read(path).map_err(|error| unreadable(path, error))?;
        let record = Record::from_bytes(&bytes).map_err(|how| damaged(path, how))?;
        if key_of(&record.lease_id) != self.key {
            return Err(damaged(path, "it is the record of another lease"));
        }
        let mut files = HashMap::new();
        for tensor in &record.tensors {
            if !files.contains_key(&tensor.file) {
                let path = path.with_file_name(&tensor.file);
                let length = path.metadata().map_err(|error| unreadable(&path, error))?.len();
                files.insert(tensor.file.clone(), (TensorFile::at(path, true), length));
            }
        }
        for unused in self.others.iter().filter(|path| !files.contains_key(&name_of(path))) {
            drop(fs::remove_file(unused));
        }
        Ok((record, files))
    }

    /// Returns why the last stop could not save the lease, if it said so.
    pub fn cause_of_loss(&self) -> Option<String> {
        let note =
            self.others.iter().find(|path| path.extension().is_some_and(|extension| extension == "lost"))?;
        fs::read_to_string(note).ok()
    }

    /// Makes the error for a file of this lease that does not hold what its record says.
    pub fn damaged(&self, record: &Path, file: Option<&str>, how: impl std::fmt::Display) -> Error {
        damaged(&file.map_or_else(|| record.to_owned(), |file| record.with_file_name(file)), how)
    }

    /// Removes the lease's files, if none of them has been written to for that long.
    pub fn remove_if_older_than(&self, age: Duration) {
        let all = || self.record.iter().chain(&self.others);
        let is_old = |path: &PathBuf| {
            let written = path.metadata().and_then(|metadata| metadata.modified());
            written.is_ok_and(|written| written.elapsed().unwrap_or_default() >= age)
        };
        if all().all(is_old) {
            all().for_each(|path| drop(fs::remove_file(path)));
        }
    }
}

fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
    let written =
        file.write_all(bytes).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&unfinished, path));
    written.inspect_err(|_| drop(fs::remove_file(&unfinished)))
}
