//! The host memory that copies go through: the arena, and the regions of callers on this host.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use telegpu_compiler::Backend;
use telegpu_graph::{Reason, Result, refuse};
use telegpu_ipc::messages::{PIECE_BYTES, RegionId, Transfer};
use telegpu_shm::{Payer, Region};

pub struct HostMemory<B: Backend> {
    arena: Rc<B::Pinned>,
    regions: HashMap<RegionId, Shared<B>>,
    /// Regions that were dropped but are still pinned. Unpinning waits for every running kernel, so it is put
    /// off until no long run is on the device.
    retired: Vec<Shared<B>>,
}

struct Shared<B: Backend> {
    payer: Payer,
    region: Arc<Region>,
    pieces: Vec<Rc<B::Pinned>>,
}

impl<B: Backend> HostMemory<B> {
    pub fn new(backend: &B, arena: Region) -> Result<Self> {
        let whole = 0..arena.size();
        Ok(Self {
            arena: backend.pin(arena.into(), whole)?.into(),
            regions: HashMap::new(),
            retired: Vec::new(),
        })
    }

    pub fn adopt(&mut self, id: RegionId, payer: Payer, region: Region) {
        self.regions.insert(id, Shared { payer, region: region.into(), pieces: Vec::new() });
    }

    pub fn pin_next_piece(&mut self, backend: &B, id: RegionId) -> Result<()> {
        let Some(Shared { region, pieces, .. }) = self.regions.get_mut(&id) else {
            refuse!(Internal, "the worker has no {id:?}");
        };
        let start = pieces.len() * PIECE_BYTES;
        pieces.push(backend.pin(region.clone(), start..region.size().min(start + PIECE_BYTES))?.into());
        Ok(())
    }

    pub fn find(&self, Transfer { region, range, .. }: &Transfer) -> Result<Rc<B::Pinned>> {
        let Some(id) = region else { return Ok(self.arena.clone()) };
        let piece = self.regions.get(id).and_then(|shared| shared.pieces.get(range.start / PIECE_BYTES));
        piece
            .cloned()
            .ok_or_else(|| Reason::Internal.error(format!("bytes {range:?} of {id:?} are not pinned")))
    }

    pub fn forget(&mut self, id: RegionId) {
        self.retired.extend(self.regions.remove(&id));
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    pub fn retired_bytes(&self, payer: Payer) -> usize {
        self.retired.iter().filter(|shared| shared.payer == payer).map(|shared| shared.region.size()).sum()
    }

    /// Unpins one piece of a retired region that no copy uses any more, and returns whether there was one.
    pub fn unpin_a_piece(&mut self) -> bool {
        let is_unused =
            |shared: &Shared<B>| shared.pieces.last().is_none_or(|piece| Rc::strong_count(piece) == 1);
        let Some(position) = self.retired.iter().position(is_unused) else { return false };
        if self.retired[position].pieces.pop().is_none() {
            // The last process to drop a region frees its pages, which takes 0.1 s for each GiB, so another
            // thread does it.
            let region = self.retired.swap_remove(position).region;
            drop(std::thread::Builder::new().spawn(|| drop(region)));
        }
        true
    }
}
