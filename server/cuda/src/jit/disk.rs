//! Keeps compiled kernels and the results of tuning in a folder, which several workers may share.
//!
//! Whatever goes wrong here costs only the time to make them again. A file starts with a digest of its name and its
//! image, so that a damaged or misplaced one is never loaded.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;
use telegpu_graph::say;

use crate::launch::{Digest, digest};

/// A later format gets a folder of its own.
const FORMAT_FOLDER: &str = "v1";
const MOST_BYTES: u64 = 256 << 20;
/// The folder is trimmed at the first write, and again whenever this share of its limit has been written.
const TRIM_EVERY: u64 = 16;

pub struct DiskCache {
    folder: PathBuf,
    most_bytes: u64,
    bytes_until_trim: AtomicU64,
}

impl DiskCache {
    pub fn open(folder: &Path) -> Option<Self> {
        let opened = Self::with_limit(folder, MOST_BYTES);
        let warn = |error: &io::Error| {
            say(format_args!(
                "warning: kernels are not kept in {}: {error}. Name another folder with --kernel-cache",
                folder.display()
            ))
        };
        opened.inspect_err(warn).ok()
    }

    /// Whoever can write to the folder can run code on the device, so it must be the server's alone.
    fn with_limit(folder: &Path, most_bytes: u64) -> io::Result<Self> {
        let folder = folder.join(FORMAT_FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        if !is_private(&fs::symlink_metadata(&folder)?) {
            return Err(io::Error::other("other users can write to it"));
        }
        Ok(Self { folder, most_bytes, bytes_until_trim: AtomicU64::new(0) })
    }

    pub fn read(&self, key: &Digest) -> Option<Vec<u8>> {
        let file = File::open(self.folder.join(hex::encode(key))).ok()?;
        // Someone who can write to a folder above could have swapped this one since it was opened.
        file.metadata().ok().filter(|metadata| is_private(metadata) && metadata.len() <= self.most_bytes)?;
        let mut bytes = Vec::new();
        io::copy(&mut &file, &mut bytes).ok()?;
        let (check, image) = bytes.split_first_chunk()?;
        // The time of the last use decides what is trimmed.
        drop(file.set_modified(SystemTime::now()));
        (*check == digest(&[key, image])).then(|| image.to_vec())
    }

    pub fn write(&self, key: &Digest, image: &[u8]) {
        let written = tempfile::NamedTempFile::new_in(&self.folder).and_then(|mut file| {
            file.write_all(&[&digest(&[key, image]), image].concat())?;
            Ok(file.persist(self.folder.join(hex::encode(key)))?)
        });
        let count = |left: u64| left.checked_sub(image.len() as u64);
        if written.is_ok()
            && self.bytes_until_trim.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_err()
        {
            self.bytes_until_trim.store(self.most_bytes / TRIM_EVERY, Ordering::Relaxed);
            drop(self.trim());
        }
    }

    /// Removes the files that were used longest ago, until there is room for what may be written before the next trim.
    fn trim(&self) -> io::Result<()> {
        let entries = fs::read_dir(&self.folder)?.flatten();
        let mut files =
            Vec::from_iter(entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))));
        files.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));
        let mut bytes = self.most_bytes / TRIM_EVERY;
        for (metadata, path) in files {
            bytes += metadata.len();
            if bytes > self.most_bytes {
                drop(fs::remove_file(path));
            }
        }
        Ok(())
    }
}

fn is_private(metadata: &fs::Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_damaged_or_misplaced_file_is_not_read() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::open(folder.path()).unwrap();
        let path = |key: Digest| cache.folder.join(hex::encode(key));
        cache.write(&[1; 32], b"image");
        assert_eq!(cache.read(&[1; 32]).unwrap(), b"image");

        fs::copy(path([1; 32]), path([2; 32])).unwrap();
        assert_eq!(cache.read(&[2; 32]), None);
        let whole = fs::read(path([1; 32])).unwrap();
        for damaged in [&whole[..whole.len() - 1], &whole[..7], &[&whole[..], b"x"].concat(), &[]] {
            fs::write(path([1; 32]), damaged).unwrap();
            assert_eq!(cache.read(&[1; 32]), None);
        }
        cache.write(&[1; 32], b"again");
        assert_eq!(cache.read(&[1; 32]).unwrap(), b"again");
    }

    /// The sample is never edited. Its first 32 bytes are the digest of its name and of the rest.
    #[test]
    fn a_file_of_the_first_format_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::open(folder.path()).unwrap();
        let sample =
            hex::decode("fb00d4a479d36319791443fcd3c9ca05a6fc52fd9749db5c140ce5501fa1b5bd696d616765");
        fs::write(folder.path().join("v1").join("01".repeat(32)), sample.unwrap()).unwrap();
        assert_eq!(cache.read(&[1; 32]).unwrap(), b"image");
    }

    #[test]
    fn what_others_can_write_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::open(folder.path()).unwrap();
        cache.write(&[1; 32], b"image");
        fs::set_permissions(cache.folder.join(hex::encode([1; 32])), fs::Permissions::from_mode(0o666))
            .unwrap();
        assert_eq!(cache.read(&[1; 32]), None);
        fs::set_permissions(&cache.folder, fs::Permissions::from_mode(0o770)).unwrap();
        assert!(DiskCache::open(folder.path()).is_none());
    }

    #[test]
    fn the_folder_stays_within_its_limit() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::with_limit(folder.path(), 64_000).unwrap();
        for number in 0..200 {
            cache.write(&[number; 32], &[7; 1000]);
            let sizes =
                fs::read_dir(&cache.folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len());
            assert!(sizes.sum::<u64>() <= 64_200);
        }
        assert!(cache.read(&[199; 32]).is_some() && cache.read(&[0; 32]).is_none());
    }

    #[test]
    fn a_folder_that_has_gone_costs_nothing_but_time() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::open(folder.path()).unwrap();
        fs::remove_dir(&cache.folder).unwrap();
        cache.write(&[1; 32], b"image");
        assert_eq!(cache.read(&[1; 32]), None);
    }
}
