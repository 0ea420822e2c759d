//! Sizes past 32 bits.

use telegpu_client::DType::{F16, F32};
use telegpu_client::{GraphDef, HostTensor, NodeDef, Reason, TensorSpec};
use telegpu_reference::{Array, RawDefinition};

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends};

on_both_backends!(
    #[ignore = "needs 10 GiB of memory"]
    a_tensor_past_2_gib_travels_with_default_settings,
    a_tensor_of_more_than_2_to_the_31_elements_is_computed_on,
);

async fn a_tensor_past_2_gib_travels_with_default_settings(backend: Backend) {
    const WORDS: u32 = (1 << 29) + 12_345;
    let server = Server::start(backend, "");
    let bytes = Vec::from_iter((0..WORDS).map(u32::to_le_bytes)).into_flattened();
    let tensor = server
        .client()
        .await
        .upload(&HostTensor::from_bytes(TensorSpec::new(F32, [u64::from(WORDS)]).unwrap(), bytes).unwrap())
        .unwrap();
    let values = tensor.download().await.unwrap();
    assert!(values.bytes().as_chunks().0.iter().copied().map(u32::from_le_bytes).eq(0..WORDS));
}

async fn a_tensor_of_more_than_2_to_the_31_elements_is_computed_on(backend: Backend) {
    const ROWS: u64 = 65_544;
    const COLUMNS: u64 = 32_776;
    const PICKED: [u64; 3] = [1, 65_519, ROWS - 1];
    let server = Server::start(backend, "--max-operation-time 10m --device-memory 9GiB");
    let (down, across) = (|row: u64| (row % 31) as f64 - 4.0, |column: u64| (column % 29) as f64 - 14.0);
    let definition = GraphDef::default()
        .input("column", F16, [ROWS, 1])
        .input("row", F16, [1, COLUMNS])
        .input("picker", F16, [3, ROWS])
        .node(NodeDef::new("outer", "Gemm", ["column", "row"]))
        .node(NodeDef::new("shifted", "Add", ["outer", "column"]))
        .node(NodeDef::new("picked", "Gemm", ["picker", "shifted"]))
        .output("picked");
    let launch = (server.client().await.build_graph(&definition).unwrap().launch())
        .input("column", Array::from_fn(&[ROWS, 1], |index| down(index[0])).tensor(F16))
        .input("row", Array::from_fn(&[1, COLUMNS], |index| across(index[1])).tensor(F16))
        .input(
            "picker",
            Array::from_fn(&[3, ROWS], |index| f64::from(PICKED[index[0] as usize] == index[1])).tensor(F16),
        );
    let exact =
        Array::from_fn(&[3, COLUMNS], |index| down(PICKED[index[0] as usize]) * (across(index[1]) + 1.0));
    exact.assert_equals(launch.await.unwrap().get("picked").unwrap(), "rows of an outer product");
}

/// The other tests run out of a cap. Here the card itself is too small, as the context takes some memory.
#[tokio::test]
#[ignore = "needs an NVIDIA GPU"]
async fn cuda_itself_running_out_of_memory_is_survived() {
    let server = Server::start(Backend::Cuda, "");
    let columns = server.device().await.memory.unwrap().total_bytes / (4 << 20) - 1;
    let nearly_all = server
        .client()
        .await
        .gemm(filled(F32, &[1 << 20, 0], 0.0), filled(F32, &[0, columns], 0.0))
        .resident()
        .unwrap();
    assert_refused(nearly_all.ready().await, Reason::OutOfMemory, "free some tensors");
    assert!(server.device().await.memory.unwrap().pooled_bytes < 1 << 30, "memory was spent on it");
    server.assert_unharmed().await;
}
