//! A graph on its way to a worker. It stays encoded until a planning thread needs it, since decoding a large one would
//! keep the worker's own thread from other users' launches. So would receiving it at once, so it travels in pieces.

use std::sync::{Mutex, OnceLock, PoisonError};

use bytes::Bytes;
use telegpu_graph::{Error, Graph, Result};

const PIECE_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct SentGraph {
    /// These are dropped once they have been decoded.
    pieces: Mutex<Vec<Bytes>>,
    decoded: OnceLock<Result<Graph>>,
}

impl SentGraph {
    /// Encodes a graph as the pieces that [`add`](Self::add) takes.
    pub fn pieces_of(graph: &Graph) -> Vec<Bytes> {
        let bytes = postcard::to_extend(graph, Vec::new()).expect("every list in a graph knows its length");
        let bytes = Bytes::from(bytes);
        bytes.chunks(PIECE_BYTES).map(|piece| bytes.slice_ref(piece)).collect()
    }

    pub fn add(&self, piece: Bytes) {
        self.pieces.lock().unwrap_or_else(PoisonError::into_inner).push(piece);
    }

    /// Every piece must have been added by now.
    pub fn decoded(&self) -> Result<&Graph> {
        let decode = || {
            let bytes = std::mem::take(&mut *self.pieces.lock().map_err(Error::internal)?).concat();
            postcard::from_bytes(&bytes).map_err(Error::internal)
        };
        self.decoded.get_or_init(decode).as_ref().map_err(Error::clone)
    }
}

impl From<Graph> for SentGraph {
    fn from(graph: Graph) -> Self {
        Self { pieces: Mutex::default(), decoded: OnceLock::from(Ok(graph)) }
    }
}
