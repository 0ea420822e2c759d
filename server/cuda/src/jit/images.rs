//! Finds a kernel's image in memory or on disk, or else compiles it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Error, Result};

use super::disk::DiskCache;
use crate::compiler::Nvrtc;
use crate::launch::{Digest, Source, digest};

/// An image has some tens of KiB, and all those of the largest plan fit.
const IMAGES_IN_MEMORY: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// One plan compiles on at most this many threads, and on at most half of the cores.
const MOST_THREADS: usize = 8;
/// NVRTC recurses deeply.
const STACK_BYTES: usize = 16 << 20;

/// A cubin, or PTX if the card is newer than the compiler.
pub type Image = Arc<[u8]>;

pub struct Images {
    nvrtc: Nvrtc,
    in_memory: Mutex<LruCache<Digest, Image>>,
    on_disk: Option<Arc<DiskCache>>,
}

impl Images {
    pub fn new(nvrtc: Nvrtc, on_disk: Option<Arc<DiskCache>>) -> Self {
        Self { nvrtc, in_memory: Mutex::new(LruCache::new(IMAGES_IN_MEMORY)), on_disk }
    }

    pub fn kind(&self) -> String {
        self.nvrtc.output()
    }

    /// Returns the image of each source, and compiles those that are new side by side.
    pub fn of_all(&self, sources: &[Arc<Source>]) -> Result<Vec<Image>> {
        let missing = sources.iter().filter(|source| !self.in_memory.lock().contains(&source.digest)).count();
        if missing == 0 {
            return sources.iter().map(|source| self.of(source)).collect();
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let next = AtomicUsize::new(0);
        let work = || {
            let positions = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let own = positions.take_while(|&position| position < sources.len());
            own.map(|position| Ok((position, self.of(&sources[position])?))).collect::<Result<Vec<_>>>()
        };
        let mut images = std::thread::scope(|scope| {
            let start = |_| {
                std::thread::Builder::new()
                    .name("nvrtc".to_owned())
                    .stack_size(STACK_BYTES)
                    .spawn_scoped(scope, work)
            };
            let threads: Vec<_> = (0..missing.min(cores / 2).clamp(1, MOST_THREADS)).map(start).collect();
            let mut images = Vec::new();
            for thread in threads {
                images.extend(
                    thread
                        .map_err(Error::internal)?
                        .join()
                        .map_err(|_| Error::internal("the compiler panicked"))??,
                );
            }
            Ok(images)
        })?;
        images.sort_by_key(|&(position, _)| position);
        Ok(images.into_iter().map(|(_, image)| image).collect())
    }

    fn of(&self, source: &Source) -> Result<Image> {
        if let Some(image) = self.in_memory.lock().get(&source.digest) {
            return Ok(image.clone());
        }
        let text = source.whole_text();
        let key = digest(&[self.nvrtc.identity().as_bytes(), text.as_bytes()]);
        let image = match self.on_disk.as_ref().and_then(|cache| cache.read(&key)) {
            Some(image) => image,
            None => {
                let image = self.nvrtc.compile_own(&text).map_err(|error| error.within(&source.name))?;
                self.on_disk.iter().for_each(|cache| cache.write(&key, &image));
                image
            }
        };
        let image = Image::from(image);
        self.in_memory.lock().put(source.digest, image.clone());
        Ok(image)
    }
}
