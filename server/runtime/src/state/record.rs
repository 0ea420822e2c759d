//! Version 1 of a lease's record, which holds all of a dormant lease but its tensors' bytes.
//!
//! A record's file is this protobuf message, followed by its CRC-32 in four little-endian bytes. Field numbers must
//! never change their meaning.

use std::collections::HashMap;

use prost::Message;
use telegpu_proto::v1::{CommandError, ExecuteResponse, Graph, OpenLeaseRequest};

#[derive(Message)]
pub struct Record {
    #[prost(string, tag = 1)]
    pub lease_id: String,
    #[prost(uint64, tag = 2)]
    pub number: u64,
    #[prost(string, tag = 3)]
    pub user_name: String,
    /// This tells the user from a later one of the same name.
    #[prost(string, tag = 4)]
    pub user_id: String,
    /// The device's label, such as `cuda:0`.
    #[prost(string, tag = 5)]
    pub device: String,
    #[prost(message, required, tag = 6)]
    pub request: OpenLeaseRequest,
    /// This and the next two are milliseconds since 1970.
    #[prost(uint64, tag = 7)]
    pub opened_ms: u64,
    #[prost(uint64, tag = 8)]
    pub used_ms: u64,
    #[prost(uint64, tag = 9)]
    pub lapses_ms: u64,
    /// The sequence number of the last command that was taken.
    #[prost(uint64, tag = 10)]
    pub taken: u64,
    #[prost(uint64, tag = 11)]
    pub acknowledged: u64,
    #[prost(message, repeated, tag = 12)]
    pub replies: Vec<ExecuteResponse>,
    #[prost(message, repeated, tag = 13)]
    pub tensors: Vec<TensorRecord>,
    #[prost(message, repeated, tag = 14)]
    pub graphs: Vec<GraphRecord>,
    #[prost(message, repeated, tag = 15)]
    pub failed_tensors: Vec<FailureRecord>,
    #[prost(message, repeated, tag = 16)]
    pub failed_graphs: Vec<FailureRecord>,
}

#[derive(Message)]
pub struct TensorRecord {
    #[prost(uint64, tag = 1)]
    pub handle: u64,
    /// A value of the protocol's `DataType`.
    #[prost(int32, tag = 2)]
    pub dtype: i32,
    #[prost(uint64, repeated, tag = 3)]
    pub shape: Vec<u64>,
    /// The name of a file beside the record.
    #[prost(string, tag = 4)]
    pub file: String,
    #[prost(uint64, tag = 5)]
    pub offset: u64,
    /// The CRC-32 of each 16 MiB of the tensor.
    #[prost(fixed32, repeated, tag = 6)]
    pub checksums: Vec<u32>,
}

#[derive(Message)]
pub struct GraphRecord {
    #[prost(uint64, tag = 1)]
    pub handle: u64,
    #[prost(message, required, tag = 2)]
    pub graph: Graph,
    #[prost(map = "string, uint64", tag = 3)]
    pub bindings: HashMap<String, u64>,
    /// What the graph counts against the limits on nodes.
    #[prost(uint64, tag = 4)]
    pub nodes: u64,
}

/// Handles that hold an error, since their last writer failed.
#[derive(Message)]
pub struct FailureRecord {
    #[prost(uint64, repeated, tag = 1)]
    pub handles: Vec<u64>,
    #[prost(message, required, tag = 2)]
    pub cause: CommandError,
}

impl Record {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.encode_to_vec();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        let (message, checksum) = bytes.split_last_chunk().ok_or("it is cut short")?;
        if crc32fast::hash(message) != u32::from_le_bytes(*checksum) {
            return Err("its checksum does not match".to_owned());
        }
        Self::decode(message).map_err(|error| error.to_string())
    }
}
