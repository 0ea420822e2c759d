//! A graph on its way to a worker. It stays encoded until a planning thread needs it, since decoding a large one would
//! keep the worker's own thread from other users' launches.

use std::sync::{Mutex, OnceLock};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use telegpu_graph::{Error, Graph, Result};

#[derive(Debug, Serialize, Deserialize)]
pub struct SentGraph {
    /// These are dropped once they have been decoded.
    bytes: Mutex<Bytes>,
    #[serde(skip)]
    decoded: OnceLock<Result<Graph>>,
}

impl SentGraph {
    pub fn encode(graph: &Graph) -> Self {
        let bytes = postcard::to_extend(graph, Vec::new()).expect("every list in a graph knows its length");
        Self { bytes: Mutex::new(bytes.into()), decoded: OnceLock::new() }
    }

    pub fn decoded(&self) -> Result<&Graph> {
        let decode = || {
            let bytes = std::mem::take(&mut *self.bytes.lock().map_err(Error::internal)?);
            postcard::from_bytes(&bytes).map_err(Error::internal)
        };
        self.decoded.get_or_init(decode).as_ref().map_err(Error::clone)
    }
}
