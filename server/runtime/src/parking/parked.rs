//! The values of a tensor that is off the device.

use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::{Advice, MmapMut};
use telegpu_graph::Result;

use crate::settings::CHUNK_BYTES;
use crate::state::TensorFile;
use crate::users::Share;

/// A tensor moves in pieces of this size, each on a thread of its own. On disk each has a checksum, so the size is a
/// part of the state folder's format.
pub const PIECE_BYTES: u64 = 16 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub enum Parked {
    Memory(InMemory),
    Disk(Extent),
}

pub struct InMemory {
    pub pieces: Vec<Piece>,
    /// Its shares of the server's budget, and of its user's total.
    pub shares: [Share; 2],
}

/// A tensor's place in a file. Dropping it gives the space back.
pub struct Extent {
    pub file: Arc<TensorFile>,
    pub offset: u64,
    pub length: u64,
    pub checksums: Vec<u32>,
    /// Its share of its user's disk quota.
    pub share: Share,
}

/// Host memory for one piece. Faulting in small pages would take longer than the copy, so a large one has huge pages.
pub enum Piece {
    Small(Vec<u8>),
    Large(MmapMut),
}

/// Memory for a piece that has not been touched yet, so that the thread which fills it pays for its pages.
pub struct BlankPiece {
    memory: Piece,
    length: usize,
}

/// Cuts a tensor's bytes into pieces. An empty tensor is one empty piece.
pub fn pieces(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    (0..bytes.max(1)).step_by(PIECE_BYTES as usize).map(move |start| start..bytes.min(start + PIECE_BYTES))
}

impl Parked {
    pub fn shares(&self) -> &[Share] {
        match self {
            Parked::Memory(memory) => &memory.shares,
            Parked::Disk(extent) => std::slice::from_ref(&extent.share),
        }
    }

    /// Hands a piece to `take` in chunks, each with its offset in the tensor. Whether a file's bytes were the right
    /// ones is known only once this has returned. It blocks.
    pub fn read(&self, piece: Range<u64>, take: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let index = (piece.start / PIECE_BYTES) as usize;
        match self {
            Parked::Memory(memory) => {
                let offsets = piece.step_by(CHUNK_BYTES as usize);
                let chunks = memory.pieces[index].chunks(CHUNK_BYTES as usize);
                offsets.zip(chunks).try_for_each(|(offset, chunk)| take(offset, chunk))
            }
            Parked::Disk(Extent { file, offset, checksums, .. }) => {
                let in_file = offset + piece.start..offset + piece.end;
                file.read(in_file, checksums[index], |position, chunk| take(position - offset, chunk))
            }
        }
    }
}

impl BlankPiece {
    pub fn new(length: usize) -> std::io::Result<Self> {
        if length < HUGE_PAGE_BYTES {
            return Ok(Self { memory: Piece::Small(Vec::with_capacity(length)), length });
        }
        let memory = MmapMut::map_anon(length)?;
        // A kernel without huge pages refuses the advice, and is only slower.
        drop(memory.advise(Advice::HugePage));
        Ok(Self { memory: Piece::Large(memory), length })
    }

    pub fn fill(mut self, write: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Piece> {
        match &mut self.memory {
            Piece::Small(bytes) => {
                bytes.resize(self.length, 0);
                write(bytes)?;
            }
            Piece::Large(bytes) => write(bytes)?,
        }
        Ok(self.memory)
    }
}

impl Deref for Piece {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Piece::Small(bytes) => bytes,
            Piece::Large(bytes) => bytes,
        }
    }
}

impl Drop for InMemory {
    fn drop(&mut self) {
        if matches!(self.pieces.first(), Some(Piece::Large(_))) {
            let pieces = std::mem::take(&mut self.pieces);
            aside(|| drop(pieces));
        }
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let file = self.file.clone();
        let range = self.offset..self.offset + self.length;
        if self.length >= CHUNK_BYTES || Arc::strong_count(&file) == 2 {
            aside(move || file.give_back(range));
        }
    }
}

/// Freeing gigabytes takes long, and the last reference to a tensor is often dropped on a connection's thread.
fn aside(work: impl FnOnce() + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn_blocking(work);
    }
}
