//! The `telegpu.v1` protocol, and every conversion between its messages and checked types.

pub mod chunks;
pub mod codec;
pub mod command;
mod convert;
pub mod envelope;
mod findings;
#[cfg(target_os = "linux")]
pub mod same_host;
pub mod socket;
mod trace;

pub use convert::error::{error_from_status, grpc_code, refusal_in, status_from_error};
pub use convert::tensor::{dtype, handle};
pub use trace::TraceParent;

/// The Open Inference Protocol.
pub mod inference {
    tonic::include_proto!("inference");

    pub use crate::convert::inference::{Inference, InferenceCall, data_type_name, datatype, tensor_spec};
}

pub mod v1 {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("telegpu.v1");
}

/// The protocol's own description, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// One RPC.
pub struct Method {
    /// The method's HTTP path, such as `/telegpu.v1.GemmService/Gemm`.
    pub path: String,
    pub name: String,
    /// The full name of its request's type.
    pub request_type: String,
    pub takes_a_stream: bool,
}

/// Lists every RPC in an encoded set of file descriptors.
pub fn methods(descriptors: &[u8]) -> Vec<Method> {
    let mut methods = Vec::new();
    for file in
        <prost_types::FileDescriptorSet as prost::Message>::decode(descriptors).unwrap_or_default().file
    {
        for service in &file.service {
            methods.extend(service.method.iter().map(|method| Method {
                path: format!("/{}.{}/{}", file.package(), service.name(), method.name()),
                name: method.name().to_owned(),
                request_type: method.input_type().trim_start_matches('.').to_owned(),
                takes_a_stream: method.client_streaming(),
            }));
        }
    }
    methods
}

/// The header that keeps a lease's calls on its server, behind a proxy.
pub const SERVER_ID_HEADER: &str = "telegpu-server";

/// HTTP/2 settings that both sides use. The defaults halve a transfer's speed.
pub mod http2 {
    use std::time::Duration;

    pub const STREAM_WINDOW: u32 = 4 << 20;
    pub const MAX_STREAMS: u32 = 256;
    /// The connection's window has room for every stream's, so that stalled streams never block the others.
    pub const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS;
    pub const MAX_FRAME: u32 = 1 << 20;
    /// The interval between pings, which is short enough to keep a NAT's or a proxy's entry alive.
    pub const KEEP_ALIVE: Duration = Duration::from_secs(20);
}

/// The room in a message that both sides count for an inline tensor's name, type and shape.
pub const TENSOR_ENVELOPE_BYTES: u64 = 512;
