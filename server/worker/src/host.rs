//! The host memory that copies go through: the arena, and the regions of callers on this host.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use telegpu_compute::Backend;
use telegpu_graph::{Reason, Result, refuse};
use telegpu_shm::{Payer, Region};

use crate::messages::{PIECE_BYTES, RegionId, Transfer};

pub struct HostMemory<B: Backend> {
    arena: Rc<B::Pinned>,
    regions: HashMap<RegionId, Shared<B>>,
    /// Unpinning waits for every running kernel, so these wait for a good moment.
    retired: Vec<(Payer, Rc<B::Pinned>)>,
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
        if let Some(Shared { payer, pieces, .. }) = self.regions.remove(&id) {
            self.retired.extend(pieces.into_iter().map(|piece| (payer, piece)));
        }
    }

    /// Of that payer, or of any.
    pub fn has_retired(&self, payer: Option<Payer>) -> bool {
        self.retired.iter().any(|(owner, _)| payer.is_none_or(|payer| payer == *owner))
    }

    /// Says whether there was one that no copy uses any more.
    pub fn unpin_a_piece(&mut self) -> bool {
        let unused = self.retired.iter().rposition(|(_, piece)| Rc::strong_count(piece) == 1);
        unused.map(|position| self.retired.swap_remove(position)).is_some()
    }
}
