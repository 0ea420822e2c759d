//! Convolution, scatter and suppression, which have kernels or library calls of their own, against plain loops in f64.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{self, *};
use telegpu_client::{GraphBuilder, GraphDef, HostTensor, Reason};
use telegpu_reference::Array;

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends, tensor};

on_both_backends!(
    a_convolution_with_its_bias_residual_and_relu_is_exact_on_small_integers,
    f32_keeps_its_bits_and_a_nan_gets_through_the_relu,
    a_scatter_combines_its_updates_and_a_bad_index_fails_one_launch,
    suppression_keeps_the_best_of_each_pile_of_boxes,
);

/// Each has the input's shape, the weights' shape, and the stride. They go to a library, to one GEMM, and to a loop.
pub const CONVOLUTIONS: [(&[u64], &[u64], u64); 8] = [
    (&[2, 16, 9, 11], &[24, 16, 3, 3], 1),
    (&[2, 3, 20, 17], &[8, 3, 7, 7], 2),
    (&[3, 5, 33], &[7, 5, 3], 2),
    (&[1, 8, 5, 6, 7], &[8, 8, 3, 3, 3], 1),
    (&[2, 16, 8, 8], &[16, 4, 3, 3], 1),
    (&[2, 24, 9, 9], &[24, 1, 5, 5], 2),
    (&[2, 16, 6, 6], &[32, 16, 1, 1], 1),
    (&[2, 16, 7, 7], &[32, 16, 1, 1], 2),
];

/// The padding is half of the kernel, so a stride of 1 keeps the extents.
pub fn result_shape((x, w, stride): (&[u64], &[u64], u64)) -> Vec<u64> {
    [x[0], w[0]].into_iter().chain(x[2..].iter().map(|extent| extent.div_ceil(stride))).collect()
}

pub fn convolution(dtype: DType, case @ (x, w, stride): (&[u64], &[u64], u64)) -> GraphDef {
    let builder = GraphBuilder::default();
    let input = |name, shape: &[u64]| builder.input(name, dtype, shape.iter().copied());
    let pads = Vec::from_iter(w[2..].iter().map(|&taps| taps as i64 / 2));
    let convolved = builder
        .op("Conv", [input("x", x), input("w", w), input("b", &w[..1])])
        .with("group", (x[1] / w[1]) as i64)
        .with("strides", vec![stride as i64; pads.len()])
        .with("pads", pads.repeat(2));
    (convolved + input("z", &result_shape(case))).relu().output("y");
    builder.definition()
}

fn expected([x, w, b, z]: &[Array; 4], stride: u64) -> Array {
    let filters_in_a_group = w.shape[0] * w.shape[1] / x.shape[1];
    Array::from_fn(&z.shape, |at| {
        let terms = Array::from_fn(&w.shape[1..], |tap| {
            let channel = at[1] / filters_in_a_group * w.shape[1] + tap[0];
            let spatial = (2..at.len()).map(|axis| {
                (at[axis] * stride + tap[axis - 1])
                    .checked_sub(w.shape[axis] / 2)
                    .filter(|&pixel| pixel < x.shape[axis])
            });
            let pixel: Option<Vec<_>> = [Some(at[0]), Some(channel)].into_iter().chain(spatial).collect();
            pixel.map_or(0.0, |pixel| x.at(&pixel) * w.at(&[&at[1..2], tap].concat()))
        });
        (terms.values.iter().sum::<f64>() + b.at(&at[1..2]) + z.at(at)).max(0.0)
    })
}

fn operands(random: &mut StdRng, case: (&[u64], &[u64], u64)) -> [Array; 4] {
    [case.0, case.1, &case.1[..1], &result_shape(case)]
        .map(|shape| Array::from_fn(shape, |_| random.random_range(-1..=1).into()))
}

async fn convolved(
    server: &Server,
    dtype: DType,
    case: (&[u64], &[u64], u64),
    operands: &[Array; 4],
) -> HostTensor {
    let graph = server.client().await.build_graph(&convolution(dtype, case)).unwrap();
    let named = ["x", "w", "b", "z"].into_iter().zip(operands);
    let launch =
        named.fold(graph.launch(), |launch, (name, values)| launch.input(name, values.tensor(dtype)));
    launch.await.unwrap().get("y").unwrap().clone()
}

async fn a_convolution_with_its_bias_residual_and_relu_is_exact_on_small_integers(backend: Backend) {
    let server = Server::start(backend, "");
    let mut random = StdRng::seed_from_u64(1);
    for case in CONVOLUTIONS {
        let operands = operands(&mut random, case);
        let expected = expected(&operands, case.2);
        for dtype in DType::FLOATS {
            expected.assert_equals(
                &convolved(&server, dtype, case, &operands).await,
                &format!("{dtype} {case:?}"),
            );
        }
    }
}

async fn f32_keeps_its_bits_and_a_nan_gets_through_the_relu(backend: Backend) {
    let server = Server::start(backend, "");
    let mut random = StdRng::seed_from_u64(2);
    for case in CONVOLUTIONS {
        let mut operands = operands(&mut random, case);
        operands[0] = operands[0].map(|value| value * 2048.5);
        expected(&operands, case.2)
            .assert_equals(&convolved(&server, F32, case, &operands).await, &format!("{case:?}"));
        operands[0].values[0] = f64::NAN;
        for dtype in [F32, F16] {
            let result = convolved(&server, dtype, case, &operands).await.to_f64_vec();
            assert!(result[0].is_nan() && !result[result.len() - 1].is_nan(), "{dtype} {case:?}");
        }
    }
}

pub const SCATTERS: [(DType, &str); 7] =
    [(U8, "none"), (F64, "none"), (F16, "add"), (I64, "add"), (I32, "mul"), (F32, "max"), (U64, "min")];

pub fn scatter(dtype: DType, reduction: &str) -> GraphDef {
    let builder = GraphBuilder::default();
    let operands = [
        builder.input("x", dtype, [4, 2]),
        builder.input("rows", I64, [3, 1]),
        builder.input("updates", dtype, [3, 2]),
    ];
    builder.op("ScatterND", operands).with("reduction", reduction).output("y");
    builder.definition()
}

async fn a_scatter_combines_its_updates_and_a_bad_index_fails_one_launch(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for (dtype, reduction) in SCATTERS {
        let graph = gpu.build_graph(&scatter(dtype, reduction)).unwrap();
        let scattered = async |rows: [i64; 3]| {
            let launch = graph
                .launch()
                .input("x", filled(dtype, &[4, 2], 3.0))
                .input("rows", HostTensor::new([3, 1], rows)?);
            Ok(launch
                .input("updates", tensor(dtype, &[3, 2], &[1.0, 2.0, 4.0, 5.0, 6.0, 1.0]))
                .await?
                .get("y")?
                .to_f64_vec())
        };
        assert_refused(scattered([0, 1 << 40, 1]).await, Reason::IndexOutOfRange, "1099511627776");
        let (rows, expected) = match reduction {
            "none" => ([0, -1, 1], [1, 2, 6, 1, 3, 3, 4, 5]),
            "add" => ([0, -1, 0], [10, 6, 3, 3, 3, 3, 7, 8]),
            "mul" => ([0, -1, 0], [18, 6, 3, 3, 3, 3, 12, 15]),
            "max" => ([0, -1, 0], [6, 3, 3, 3, 3, 3, 4, 5]),
            _ => ([0, -1, 0], [1, 1, 3, 3, 3, 3, 3, 3]),
        };
        assert_eq!(scattered(rows).await, Ok(expected.map(f64::from).into()), "{dtype} {reduction}");
    }
}

const BOXES: u64 = 1500;
const PILES: u64 = 7;

pub fn suppression() -> GraphDef {
    let builder = GraphBuilder::default();
    let [boxes, scores] =
        [builder.input("boxes", F32, [1, BOXES, 4]), builder.input("scores", F32, [1, 2, BOXES])];
    let [kept, count] = builder
        .op("PaddedNonMaxSuppression", [boxes, scores, builder.ints(&[10]), builder.scalar(F32, 0.5)])
        .results();
    kept.output("kept");
    count.output("count");
    builder.definition()
}

async fn suppression_keeps_the_best_of_each_pile_of_boxes(backend: Backend) {
    let server = Server::start(backend, "");
    let graph = server.client().await.build_graph(&suppression()).unwrap();
    let boxes = Array::from_fn(&[1, BOXES, 4], |at| (at[1] % PILES * 2 + at[2] / 2) as f64);
    // In the first class all scores are equal, and in the second they rise.
    let scores = Array::from_fn(&[1, 2, BOXES], |at| (at[1] * at[2]) as f64 - 700.0);
    let results =
        graph.launch().input("boxes", boxes.tensor(F32)).input("scores", scores.tensor(F32)).await.unwrap();
    let expected = (0..PILES).map(|best| [0, 0, best]).chain((0..PILES).map(|best| [0, 1, BOXES - 1 - best]));
    let expected = Vec::from_iter(expected.flatten().map(|number| number as f64));
    assert_eq!(results.get("count").unwrap().to_f64_vec(), [2.0 * PILES as f64]);
    assert_eq!(results.get("kept").unwrap().to_f64_vec()[..expected.len()], expected);
}
