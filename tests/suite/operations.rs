//! What random graphs do not reach: integers, casts, edge values, long lines, and shapes from inputs.

use telegpu_client::DType::*;
use telegpu_client::{Client, DType, Dim, GraphBuilder, GraphDef, HostTensor, NodeDef, Reason, Value};
use telegpu_reference::{Array, RawDefinition};

use crate::support::{Backend, Server, assert_refused, counting, filled, on_both_backends, tensor};

on_both_backends!(
    integers_wrap_and_never_trap,
    casts_round_saturate_and_wrap_as_onnx_says,
    minima_follow_numpy_at_the_ends_of_every_range,
    nan_ties_and_empty_axes_follow_numpy,
    lines_of_every_length_and_stride_are_whole,
    a_small_inline_input_decides_a_shape,
    a_bad_index_fails_that_launch_and_its_dependents_alone,
    an_overflow_is_found_at_any_position_and_only_nan_is_exempt,
    a_huge_expand_is_refused_before_memory_is_spent,
);

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

fn longs(values: &[i64]) -> HostTensor {
    HostTensor::new([values.len() as u64], values).unwrap()
}

fn vector(dtype: DType, values: &[f64]) -> HostTensor {
    tensor(dtype, &[values.len() as u64], values)
}

/// Runs it fused and unfused, which must give the same bits.
async fn compute<const N: usize>(
    gpu: &Client,
    inputs: [HostTensor; N],
    function: impl for<'g> Fn(&'g GraphBuilder, [Value<'g>; N]) -> Value<'g>,
) -> HostTensor {
    let mut results = Vec::new();
    for no_fuse in [false, true] {
        let graph = GraphBuilder::default();
        graph.no_fuse(no_fuse);
        function(
            &graph,
            std::array::from_fn(|index| {
                graph.input(&index.to_string(), inputs[index].dtype(), inputs[index].shape().to_vec())
            }),
        )
        .output("y");
        let launch = inputs
            .iter()
            .enumerate()
            .fold(gpu.build_graph(&graph).unwrap().launch(), |launch, (index, values)| {
                launch.input(index.to_string(), values)
            });
        results.push(launch.await.unwrap().get("y").unwrap().clone());
    }
    assert!(
        results[0] == results[1],
        "fused {:?}, unfused {:?}",
        results[0].to_f64_vec(),
        results[1].to_f64_vec()
    );
    results.remove(0)
}

#[track_caller]
fn assert_values(result: HostTensor, expected: &[f64]) {
    assert_eq!(format!("{:?}", result.to_f64_vec()), format!("{expected:?}"), "{result:?}");
}

async fn integers_wrap_and_never_trap(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let big = (1 << 60) + 1;
    assert_eq!(
        compute(gpu, [longs(&[big, -7, 7, i64::MIN, 5]), longs(&[1, 2, -2, -1, 0])], |_, [x, y]| x / y).await,
        longs(&[big, -3, -3, i64::MIN, 0])
    );
    assert_eq!(
        compute(gpu, [longs(&[3, -1, 2, 0, -2]), longs(&[39, -3, -1, 0, 3])], |_, [x, y]| x.pow(y)).await,
        longs(&[4_052_555_153_018_976_267, -1, 0, 1, -8])
    );
    assert_values(
        compute(gpu, [longs(&[big, big]), longs(&[big - 1, big])], |_, [x, y]| x.equal(y)).await,
        &[0.0, 1.0],
    );
    // The sum wraps to -2³¹ before it is compared.
    assert_values(
        compute(gpu, [vector(I32, &[2_147_483_647.0, 5.0]), vector(I32, &[1.0])], |_, [x, y]| (x + y).max(y))
            .await,
        &[1.0, 6.0],
    );
    assert_values(
        compute(gpu, [vector(I8, &[-128.0, -3.0, 100.0])], |_, [x]| x.abs() + x.relu()).await,
        &[-128.0, 3.0, -56.0],
    );
    assert_eq!(
        compute(gpu, [longs(&[big, 2, -9])], |_, [x]| x.cum_sum(0)).await,
        longs(&[big, big + 2, big - 7])
    );
    assert_values(
        compute(gpu, [vector(I32, &[-3.0, -4.0])], |_, [x]| {
            x.reduce_mean(&[0]).concat(x.reduce_max(&[0]), 0)
        })
        .await,
        &[-3.0, -3.0],
    );
    assert_values(
        compute(gpu, [vector(F32, &[2.0, -2.0]), longs(&[3])], |_, [x, y]| x.pow(y)).await,
        &[8.0, -8.0],
    );

    let (x, y) = (vector(F16, &[1.0, 2.0, 3.0, NAN]), vector(F16, &[2.0]));
    for (op, expected) in [
        ("Equal", [0, 1, 0, 0]),
        ("Less", [1, 0, 0, 0]),
        ("LessOrEqual", [1, 1, 0, 0]),
        ("Greater", [0, 0, 1, 0]),
        ("GreaterOrEqual", [0, 1, 1, 0]),
    ] {
        assert_values(
            compute(gpu, [x.clone(), y.clone()], |graph, pair| graph.op(op, pair)).await,
            &expected.map(f64::from),
        );
    }
    let flags = [[0.0, 0.0, 1.0, 1.0], [0.0, 1.0, 0.0, 1.0]].map(|values| vector(Bool, &values));
    let either_not_both = compute(gpu, flags, |graph, pair| {
        graph.op("And", [graph.op("Or", pair), graph.op("Not", [graph.op("And", pair)])])
    });
    assert_values(either_not_both.await, &[0.0, 1.0, 1.0, 0.0]);
}

async fn casts_round_saturate_and_wrap_as_onnx_says(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let cast = async |values: HostTensor, to| compute(gpu, [values], |_, [x]| x.cast(to)).await;
    assert_eq!(cast(vector(F32, &[0.01]), BF16).await.bytes()[..], [0x24, 0x3C]);
    // Just past a tie, which a detour through f32 would lose.
    assert_values(
        cast(vector(F64, &[2049.0 + 1e-9, 2049.0, 1e9, -1e-30]), F16).await,
        &[2050.0, 2048.0, INF, -0.0],
    );
    assert_values(cast(vector(F32, &[2.9, -2.9, 3e9, NAN]), I32).await, &[2.0, -2.0, 2_147_483_647.0, 0.0]);
    assert_values(cast(longs(&[200, -129, 1 << 40]), I8).await, &[-56.0, 127.0, 0.0]);
    assert_values(cast(vector(F32, &[0.0, -0.0, 0.25, NAN]), Bool).await, &[0.0, 0.0, 1.0, 1.0]);
    assert_eq!(
        cast(vector(F32, &[1.0, 17.0, 19.0, 1e6, -INF, 0.001_953_125, 0.0009]), F8E4M3).await.bytes()[..],
        [0x38, 0x58, 0x5A, 0x7E, 0xFE, 0x01, 0]
    );
    assert_eq!(
        cast(vector(F32, &[1.0, 9.0, 1e6, -0.25]), F8E5M2).await.bytes()[..],
        [0x3C, 0x48, 0x7B, 0xB4]
    );
    let raw = |dtype, bytes: &[u8]| {
        HostTensor::from_bytes(
            telegpu_client::TensorSpec::new(dtype, [bytes.len() as u64]).unwrap(),
            bytes.to_vec(),
        )
        .unwrap()
    };
    assert_values(cast(raw(F8E4M3, &[0x7E, 0x7F, 0x81]), F32).await, &[448.0, NAN, -0.001_953_125]);
    assert_values(cast(raw(F8E5M2, &[0x7B, 0x7C, 0x7D]), F16).await, &[57344.0, INF, NAN]);
    assert_values(cast(raw(Bool, &[0, 1, 7]), I64).await, &[0.0, 1.0, 1.0]);
    assert_values(
        compute(gpu, [vector(F32, &[2049.0, 0.5])], |_, [x]| x.cast(F16).cast(F32) - x).await,
        &[-1.0, 0.0],
    );
    for (from, to) in DType::ALL.into_iter().flat_map(|from| DType::ALL.map(|to| (from, to))) {
        let top = if from == Bool || to == Bool { 1.0 } else { 6.0 };
        assert_values(cast(vector(from, &[0.0, 1.0, 6.0, 1.0, 6.0]), to).await, &[0.0, 1.0, top, 1.0, top]);
    }
}

async fn minima_follow_numpy_at_the_ends_of_every_range(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let cases = [
        (vector(F16, &[3.0, -INF, 1.0, -INF]), -INF, [1.0, 3.0]),
        (vector(F32, &[1.0, NAN, -5.0, NAN]), NAN, [1.0, 3.0]),
        (vector(I8, &[127.0, -128.0, -127.0]), -128.0, [1.0, 1.0]),
        (longs(&[i64::MIN, i64::MAX, i64::MIN]), i64::MIN as f64, [0.0, 2.0]),
    ];
    for (x, smallest, positions) in cases {
        assert_values(compute(gpu, [x.clone()], |graph, x| graph.op("ReduceMin", x)).await, &[smallest]);
        for (takes_last, position) in [false, true].into_iter().zip(positions) {
            let found = compute(gpu, [x.clone()], |graph, x| {
                graph.op("ArgMin", x).with("select_last_index", takes_last)
            });
            assert_values(found.await, &[position]);
        }
    }
    for (x, smallest) in [
        (vector(Bool, &[1.0, 0.0]), 0.0),
        (vector(Bool, &[]), 1.0),
        (vector(I8, &[]), 127.0),
        (vector(F32, &[]), INF),
    ] {
        assert_values(compute(gpu, [x], |graph, x| graph.op("ReduceMin", x)).await, &[smallest]);
    }
}

async fn nan_ties_and_empty_axes_follow_numpy(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    let rows = || [tensor(F32, &[3, 3], &[1.0, 5.0, 5.0, 9.0, NAN, NAN, -INF, -INF, -INF])];
    assert_values(compute(gpu, rows(), |_, [x]| x.reduce_max(&[1])).await, &[5.0, NAN, -INF]);
    assert_values(compute(gpu, rows(), |_, [x]| x.arg_max(1)).await, &[1.0, 1.0, 0.0]);
    assert_values(
        compute(gpu, rows(), |_, [x]| x.arg_max(1).with("select_last_index", true)).await,
        &[2.0, 2.0, 2.0],
    );
    assert_values(
        compute(gpu, [vector(F32, &[NAN, 1.0]), vector(F32, &[0.0, NAN])], |_, [x, y]| {
            x.min(y).concat(x.max(y), 0)
        })
        .await,
        &[NAN; 4],
    );
    assert_values(
        compute(gpu, [vector(F32, &[1e4, 1e4, -INF])], |_, [x]| x.softmax(0)).await,
        &[0.5, 0.5, 0.0],
    );
    assert_values(
        compute(gpu, [vector(F32, &[-1.5, 3.0]), vector(F32, &[2.0])], |graph, [x, most]| {
            graph.op("Floor", [graph.op("Clip", [Some(x), None, Some(most)])])
        })
        .await,
        &[-2.0, 2.0],
    );
    assert_values(
        compute(gpu, [filled(F32, &[2, 0], 0.0)], |_, [x]| x.reduce_sum(&[1]).concat(x.reduce_max(&[1]), 1))
            .await,
        &[0.0, -INF, 0.0, -INF],
    );
}

async fn lines_of_every_length_and_stride_are_whole(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = &server.client().await;
    for shape in [[3, 8, 1], [70, 33, 1], [2, 257, 3], [2, 9001, 1], [1, 300_000, 2], [2, 11, 20_000]] {
        let x = Array::from_fn(&shape, |index| {
            ((index[0] + index[1] * 7 + index[2]) % 5) as f64
                + if index[1] == shape[1] - 2 { 9.0 } else { -2.0 }
        });
        let (mut sums, stride) = (x.clone(), shape[2] as usize);
        for at in (0..x.values.len()).filter(|at| at / stride % shape[1] as usize > 0) {
            sums.values[at] += sums.values[at - stride];
        }
        let (input, case, ends) = (|| [x.tensor(F32)], format!("{shape:?}"), [shape[0], 1, shape[2]]);
        sums.assert_equals(&compute(gpu, input(), |_, [x]| x.cum_sum(1)).await, &case);
        Array::from_fn(&ends, |index| sums.at(&[index[0], shape[1] - 1, index[2]]))
            .assert_equals(&compute(gpu, input(), |_, [x]| x.reduce_sum(&[1])).await, &case);
        Array::from_fn(&ends, |_| shape[1] as f64 - 2.0)
            .assert_equals(&compute(gpu, input(), |_, [x]| x.arg_max(1)).await, &case);
        let totals = Array::from_fn(&ends, |index| {
            (0..shape[1]).map(|along| x.at(&[index[0], along, index[2]]).exp()).sum()
        });
        let weights = x.zip(&totals, |x, total| x.exp() / total);
        weights.assert_near(
            &compute(gpu, input(), |_, [x]| x.softmax(1)).await,
            &weights.map(|weight| weight * 1e-4),
            &case,
        );
    }
    assert_values(compute(gpu, [filled(F16, &[4096], 1.0)], |_, [x]| x.reduce_sum(&[0])).await, &[4096.0]);
}

async fn a_small_inline_input_decides_a_shape(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    let (x, count) = (builder.input("x", F32, ["n"]), builder.input("count", I64, [1]));
    builder.op("Slice", [x, builder.ints(&[0]), count * builder.ints(&[2])]).output("head");
    let (graph, before) = (gpu.build_graph(&builder).unwrap(), server.cache().await.misses);
    for (count, length) in [(1, 2), (3, 6), (1, 2), (50, 10)] {
        let outputs =
            graph.launch().input("x", counting(10, 0)).input("count", longs(&[count])).await.unwrap();
        assert_eq!(outputs.get("head").unwrap(), &counting(length, 0));
    }
    assert_eq!(server.cache().await.misses - before, 3);
    let resident = gpu.upload(&longs(&[1])).unwrap();
    assert_refused(
        graph.launch().input("x", counting(10, 0)).input("count", resident).await,
        Reason::InvalidRequest,
        "\"count\" decides a shape",
    );
}

async fn a_bad_index_fails_that_launch_and_its_dependents_alone(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    builder
        .bound("table", &gpu.upload(&counting(10, 100)).unwrap())
        .gather(builder.input("ids", I64, [Dim::from("n")]), 0)
        .output("rows");
    let graph = gpu.build_graph(&builder).unwrap();
    for bad in [10, -11, i64::MAX, i64::MIN] {
        let look_up = |ids: [i64; 2]| {
            graph.launch().input("ids", longs(&ids)).resident().unwrap().remove("rows").unwrap()
        };
        let (earlier, failed, later) = (look_up([0, 1]), look_up([3, bad]), look_up([-2, -1]));
        let dependent = gpu.gemm(&failed, &failed).submit().unwrap();
        let cause = assert_refused(
            failed.ready().await,
            Reason::IndexOutOfRange,
            &format!("node \"rows\": the index {bad} lies outside an axis of 10"),
        );
        assert_eq!(dependent.await.unwrap_err(), cause.inherited());
        assert_eq!(
            [earlier.download().await.unwrap(), later.download().await.unwrap()],
            [counting(2, 100), counting(2, 108)]
        );
    }
    drop((graph, builder));
    server.assert_unharmed().await;
}

async fn an_overflow_is_found_at_any_position_and_only_nan_is_exempt(backend: Backend) {
    const COLUMNS: usize = 9;
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let definition = GraphDef::default()
        .input("x", F16, [2, COLUMNS as u64])
        .input("exemptions", F32, [2])
        .node(NodeDef::new("y", "CheckOverflow", ["x", "exemptions"]))
        .output("y");
    let graph = gpu.build_graph(&definition).unwrap();
    // The elements fill two of the CUDA kernel's packs, and start a third.
    for position in 0..2 * COLUMNS {
        let mut values = [65504.0; 2 * COLUMNS];
        values[position] = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN][position % 3];
        let x = HostTensor::new([2, COLUMNS as u64], values).unwrap().cast(F16).unwrap();
        for exempt_row in 0..2 {
            let mut exemptions = [0.0; 2];
            exemptions[exempt_row] = f32::NAN;
            let exemptions = HostTensor::new([2], exemptions).unwrap();
            let outputs = graph.launch().input("x", &x).input("exemptions", exemptions).await;
            if exempt_row == position / COLUMNS && values[position].is_nan() {
                let result = outputs.unwrap().get("y").unwrap().to_f64_vec();
                assert_eq!(format!("{result:?}"), format!("{:?}", x.to_f64_vec()));
            } else {
                assert_refused(outputs, Reason::Overflow, "run the model in bf16");
            }
        }
    }
    drop(graph);
    server.assert_unharmed().await;
}

async fn a_huge_expand_is_refused_before_memory_is_spent(backend: Backend) {
    let server = Server::start(backend, "--device-memory 1GiB --max-operation-time 1h");
    let gpu = server.client().await;
    for is_output in [true, false] {
        let builder = GraphBuilder::default();
        let huge = builder.input("x", F32, [1]).expand(builder.ints(&[100_000, 100_000]));
        if is_output { huge } else { huge.reduce_sum(&[1]) }.output("y");
        builder.no_fuse(true);
        let y = gpu.build_graph(&builder).unwrap().launch().input("x", counting(1, 0)).resident().unwrap();
        assert_refused(y["y"].ready().await, Reason::OutOfMemory, "needs 37.3 GiB");
    }
    server.assert_unharmed().await;
}
