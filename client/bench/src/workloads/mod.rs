//! The kinds of request that the tester can send. Each is a file here, a variant of `Command`, and a line in `any`.

mod any;
mod case;
mod embed;
mod gemm;
mod launch;
mod model;
mod ping;
mod session;
mod transfer;
mod workload;

pub use any::{AnyWorkload, vary};
pub use case::{Answer, Case, Reply, Route, Sender};
pub use embed::Embed;
pub use gemm::Gemm;
pub use launch::Launch;
pub use model::Model;
pub use ping::Ping;
pub use session::Session;
pub use transfer::{Download, Upload};
pub use workload::{Workload, wrong_value};
