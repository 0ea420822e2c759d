//! Puts requests' tensors together into a padded batch, and cuts its results apart again.

use bytes::Bytes;
use telegpu_graph::{HostTensor, Known, Quoted, Result, TensorSpec, refuse};

use super::layout::{Extent, Layout, Port};

/// Rows of this size, such as images, go to the device from where they are. Smaller ones are quicker to join first.
const LARGE_ROW_BYTES: usize = 4096;

/// Packs the inputs of several requests into a batch of these shapes. Each input's bytes may be in several pieces.
pub fn pack(layout: &Layout, requests: &[&[HostTensor]], shapes: &[Known]) -> Vec<Vec<Bytes>> {
    let pack_input = |(input, port): (usize, &Port)| {
        let parts = Vec::from_iter(requests.iter().map(|request| &request[input]));
        pack_input(port, &parts, &shapes[input].spec, port.has_rows() && !layout.is_packed)
    };
    layout.copied_inputs().iter().enumerate().map(pack_input).collect()
}

/// Spare rows of a padded batch repeat the first row, so that they hold no value which a request did not.
fn pack_input(port: &Port, parts: &[&HostTensor], whole: &TensorSpec, repeats: bool) -> Vec<Bytes> {
    if let [alone] = parts
        && alone.spec() == whole
    {
        return vec![alone.bytes().clone()];
    }
    let row_bytes = row_bytes(whole);
    let has_whole_rows = |part: &&HostTensor| part.shape()[1..] == whole.shape()[1..] && part.shape()[0] > 0;
    if repeats && row_bytes >= LARGE_ROW_BYTES && parts.iter().all(has_whole_rows) {
        let spare_rows = whole.shape()[0] - parts.iter().map(|part| part.shape()[0]).sum::<u64>();
        let spares = std::iter::repeat_n(parts[0].bytes().slice(..row_bytes), spare_rows as usize);
        return parts.iter().map(|part| part.bytes().clone()).chain(spares).collect();
    }
    let mut bytes = match &port.filler {
        Some(filler) => filler.bytes().repeat(whole.elements() as usize),
        None => vec![0; whole.bytes() as usize],
    };
    let mut row = 0;
    for part in parts.iter().filter(|part| !part.bytes().is_empty()) {
        for_each_run(part.shape(), whole.shape(), part.dtype().size(), &mut |small, large, length| {
            bytes[row * row_bytes + large..][..length].copy_from_slice(&part.bytes()[small..][..length]);
        });
        row += part.shape()[0] as usize;
    }
    // An empty tensor may claim any number of rows, so looping over them could take very long.
    if repeats && row_bytes > 0 {
        for spare in row..whole.shape()[0] as usize {
            bytes.copy_within(..row_bytes, spare * row_bytes);
        }
    }
    vec![bytes.into()]
}

/// Cuts one request's rows and length out of an output of a batch, whose extent is `bucket`.
pub fn unpack(
    port: &Port,
    whole: &HostTensor,
    bucket: Extent,
    first_row: u64,
    own: Extent,
) -> Result<HostTensor> {
    if own == bucket {
        return Ok(whole.clone());
    }
    if whole.shape().len() != port.axes.len() || port.resized(whole.spec(), bucket)? != *whole.spec() {
        refuse!(
            ShapeMismatch,
            "output {} is {}, which does not follow the batch size and the length; the model cannot be batched or padded",
            Quoted(&port.name),
            whole.spec()
        );
    }
    let spec = port.resized(whole.spec(), own)?;
    let rows = &whole.bytes()[first_row as usize * row_bytes(whole.spec())..];
    let mut bytes = vec![0; spec.bytes() as usize];
    if !bytes.is_empty() {
        for_each_run(spec.shape(), whole.shape(), spec.dtype().size(), &mut |small, large, length| {
            bytes[small..][..length].copy_from_slice(&rows[large..][..length]);
        });
    }
    HostTensor::from_bytes(spec, bytes)
}

fn row_bytes(spec: &TensorSpec) -> usize {
    spec.shape().iter().skip(1).product::<u64>() as usize * spec.dtype().size()
}

/// Visits the contiguous runs of bytes of a tensor that lies in a corner of a larger one. `visit` gets each
/// run's offset in the small tensor, its offset in the large one, and its length.
fn for_each_run(
    small: &[u64],
    large: &[u64],
    element_bytes: usize,
    visit: &mut dyn FnMut(usize, usize, usize),
) {
    let bytes = |shape: &[u64]| shape.iter().product::<u64>() as usize * element_bytes;
    if small.get(1..) == large.get(1..) {
        return visit(0, 0, bytes(small));
    }
    let small_step = bytes(&small[1..]);
    let large_step = bytes(&large[1..]);
    for index in 0..small[0] as usize {
        for_each_run(&small[1..], &large[1..], element_bytes, &mut |small, large, length| {
            visit(index * small_step + small, index * large_step + large, length);
        });
    }
}
