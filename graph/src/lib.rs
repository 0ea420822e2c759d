//! What telegpu's client and server agree on: element types, shapes, operations, graphs and errors.
//!
//! Both sides run the same checks, so a client hears of most mistakes without a round trip.

// The client shows the modules that have this attribute as its own API.
#[deny(missing_debug_implementations, missing_docs)]
mod builder;
#[deny(missing_debug_implementations, missing_docs)]
mod definition;
pub mod device;
#[deny(missing_debug_implementations, missing_docs)]
mod dtype;
mod edit;
#[deny(missing_debug_implementations, missing_docs)]
mod element;
#[deny(missing_debug_implementations, missing_docs)]
mod error;
mod file;
mod folder;
mod graph;
#[deny(missing_debug_implementations, missing_docs)]
mod host_tensor;
#[deny(missing_debug_implementations, missing_docs)]
pub mod inspection;
pub mod limits;
pub mod ops;
#[deny(missing_debug_implementations, missing_docs)]
mod reason;
#[deny(missing_debug_implementations, missing_docs)]
mod shape;
mod spec;
mod text;
mod value;

pub use builder::{GraphBuilder, Value};
pub use definition::{Attribute, Dim, GraphDef, InputDef, NodeDef};
pub use dtype::{DType, Domain};
pub use edit::Edit;
pub use element::{Bool, Element, Scalar};
pub use error::{Error, Result};
pub use float8::{F8E4M3, F8E5M2};
pub use folder::file_inside;
pub use graph::{Concrete, FUSED_MARK, Graph, InputKind, Node, Stage};
pub use half::{bf16, f16};
pub use host_tensor::HostTensor;
pub use reason::{GrpcCode, Reason};
pub use shape::{Extent, IntoShape};
pub use spec::{Dims, TensorSpec, broadcast, broadcast_strides, check_rank, dense_strides};
pub use text::{Quoted, Size, printable, quoted_list, say};
pub use value::{Known, Part, ValueId};
