//! A thin async client for a telegpu server.
//!
//! ```no_run
//! use telegpu_client::{Client, HostTensor};
//!
//! # async fn example(a: &[f32], b: &[f32]) -> telegpu_client::Result<()> {
//! let gpu = Client::connect("127.0.0.1:7171").await?;
//! let a = HostTensor::new([2, 3], a)?;
//! let b = HostTensor::new([3, 2], b)?;
//! let product: Vec<f32> = gpu.gemm(&a, &b).await?.to_vec()?;
//! # Ok(()) }
//! ```
//!
//! Moving operands takes far longer than multiplying them, so [`Client::upload`] what you reuse.
//! Methods that are not `async` only queue a command. Commands take effect in the order in which
//! they were queued, and one that fails passes its error to those that depend on it.
//!
//! In a service, [`Call`] gives a call a deadline, and [`Client::healing`] carries on after a restart of the server.
//!
//! | feature | default | what it adds |
//! |---|---|---|
//! | `onnx` | on | `Model`, which reads ONNX files, and `Client::load_model` |
//! | `tls` | on | connections over TLS, which every address outside loopback uses unless it says `http://` |
//! | `ndarray` | off | `HostTensor::from_array` and `HostTensor::to_array` |

#![deny(missing_debug_implementations, missing_docs)]

mod address;
mod bound_graph;
mod buffer;
mod call;
mod certificate;
mod client;
mod commands;
mod connection;
mod credentials;
pub mod diagnostics;
mod gemm;
mod graph;
mod healing;
mod host_memory;
mod lease;
#[doc(hidden)]
pub mod login;
pub mod models;
mod operand;
mod options;
#[doc(hidden)]
pub mod owner_token;
mod pending;
mod route;
#[cfg_attr(target_os = "linux", path = "same_host/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "same_host/elsewhere.rs")]
mod same_host;
mod spin;
mod stream;
mod tensor;
mod transfer;
mod upkeep;

pub use bound_graph::BoundGraph;
pub use buffer::HostBuffer;
pub use call::Call;
pub use client::Client;
#[doc(hidden)]
pub use connection::Http1Dialer;
pub use connection::{Connection, Transport};
pub use credentials::Credentials;
pub use gemm::Gemm;
pub use graph::{Editor, Graph, GraphBuilder, Inspector, Launch, Outputs};
pub use healing::Healing;
pub use models::{Inference, ServedModel};
pub use operand::Operand;
pub use options::Options;
pub use pending::Pending;
#[doc(hidden)]
pub use spin::time_watched;
pub use telegpu_graph::{
    Attribute, Bool, DType, Dim, Element, Error, Extent, F8E4M3, F8E5M2, GraphDef, GrpcCode, HostTensor,
    IntoShape, NodeDef, Reason, Result, TensorSpec, Value, bf16, f16, inspection,
};
#[cfg(feature = "onnx")]
pub use telegpu_onnx::{Model, Pooling, PoolingMethod};
pub use telegpu_proto::command::RunReport;
pub use tensor::Tensor;
pub use transfer::{DownloadedBytes, Progress};
