//! The input of an operation, which is either here or on the device.

use std::sync::Arc;

use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
use telegpu_graph::{HostTensor, Result, TensorSpec};
use telegpu_proto::v1;
use telegpu_proto::v1::operand::Source;

use crate::Tensor;
use crate::lease::Lease;

/// A [`HostTensor`] or a [`Tensor`], as the input of an operation.
#[derive(Clone, Debug)]
pub struct Operand(Location);

#[derive(Clone, Debug)]
enum Location {
    Host(HostTensor),
    Device(Tensor),
}

impl Operand {
    pub(crate) fn spec(&self) -> &TensorSpec {
        match &self.0 {
            Location::Host(values) => values.spec(),
            Location::Device(tensor) => tensor.spec(),
        }
    }

    pub(crate) fn on_device(&self) -> Option<&Tensor> {
        if let Location::Device(tensor) = &self.0 { Some(tensor) } else { None }
    }

    pub(crate) fn on_host(&self) -> Option<&HostTensor> {
        if let Location::Host(values) = &self.0 { Some(values) } else { None }
    }

    /// Adds up the host memory that a command with these operands keeps until it is answered.
    pub(crate) fn host_bytes<'a>(operands: impl IntoIterator<Item = &'a Self>) -> u64 {
        operands.into_iter().filter_map(Self::on_host).map(|values| values.spec().bytes()).sum()
    }

    /// Encodes operands, and first uploads those that are too large to go inline. The operands must outlive
    /// the command's submission.
    pub(crate) fn encode_all<'a>(
        operands: impl IntoIterator<Item = &'a mut Self>,
        lease: &Arc<Lease>,
    ) -> Result<Vec<v1::Operand>> {
        let mut room = lease.inline_room();
        let encode = |operand: &mut Self| {
            if let Location::Host(values) = &operand.0
                && !room.take(values.spec())
                // A smaller tensor may decide a shape, so it must go inline even if there is no room.
                && values.spec().elements() > MAX_FOLDED_ELEMENTS
            {
                operand.0 = Location::Device(Tensor::upload(lease, values)?);
            }
            let source = match &operand.0 {
                Location::Host(values) => Source::InlineTensor(values.into()),
                Location::Device(tensor) => Source::Handle(tensor.handle_in(lease)?),
            };
            Ok(v1::Operand { source: Some(source) })
        };
        operands.into_iter().map(encode).collect()
    }
}

impl From<HostTensor> for Operand {
    fn from(values: HostTensor) -> Self {
        Self(Location::Host(values))
    }
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(Location::Device(tensor))
    }
}

impl<T: Clone + Into<Operand>> From<&T> for Operand {
    fn from(tensor: &T) -> Self {
        tensor.clone().into()
    }
}
