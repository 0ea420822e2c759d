//! GEMM's numbers.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::{BF16, F16, F32, F64};
use telegpu_client::{Client, DType, GraphBuilder, HostTensor, Operand};

use crate::support::{Backend, Server, filled, on_both_backends, sample, tensor};
use telegpu_reference::{Array, narrowed};

on_both_backends!(
    random_products_agree_with_f64,
    sizes_that_fill_a_device_agree_with_f64,
    f32_is_not_tf32,
    half_precision_accumulates_in_f32,
    operands_that_blas_leaves_unread_cannot_spoil_the_result,
    empty_extents_follow_blas,
    scalars_are_read_in_the_accumulators_type,
    vectors_multiply_as_in_numpy,
    long_batches_and_tall_matrices_are_whole,
    the_output_may_be_any_operand,
    arrays_of_any_layout_convert,
    a_nan_passes_through_a_fused_activation,
);

#[derive(Debug)]
struct Case {
    dtype: DType,
    a: Vec<u64>,
    b: Vec<u64>,
    c: Option<Vec<u64>>,
    alpha: f64,
    beta: f64,
    trans_a: bool,
    trans_b: bool,
}

impl Case {
    fn plain(dtype: DType, a: &[u64], b: &[u64]) -> Self {
        Self {
            dtype,
            a: a.to_vec(),
            b: b.to_vec(),
            c: None,
            alpha: 1.0,
            beta: 1.0,
            trans_a: false,
            trans_b: false,
        }
    }

    fn random(random: &mut StdRng) -> Self {
        let [m, n, k] =
            [(); 3].map(|()| *[0, 1, 1, 2, 3, 5, 7, 8, 16, 17, 31, 32, 33, 64, 65].choose(random).unwrap());
        let batch = Vec::from_iter((0..random.random_range(0..3)).map(|_| random.random_range(1..4)));
        let a = [narrowed(random, &batch), vec![m, k]].concat();
        let b = [narrowed(random, &batch), vec![k, n]].concat();
        let result = Array::from_fn(&a, |_| 0.0).matmul(&Array::from_fn(&b, |_| 0.0)).shape;
        let [alpha, beta] = [(); 2].map(|()| *[1.0, 1.0, 0.0, -1.0, 0.375, 2.5].choose(random).unwrap());
        let c = random.random_bool(0.6).then(|| narrowed(random, &result));
        Self {
            dtype: *DType::FLOATS.choose(random).unwrap(),
            a,
            b,
            c,
            alpha,
            beta,
            trans_a: random.random(),
            trans_b: random.random(),
        }
    }

    async fn check(&self, gpu: &Client, random: &mut StdRng) {
        let [a, b] = [&self.a, &self.b].map(|shape| Array::uniform(random, self.dtype, shape));
        let c = self.c.as_ref().map(|shape| Array::uniform(random, self.dtype, shape));
        let mut somewhere = |array: &Array| -> Operand {
            let values = array.tensor(self.dtype);
            if random.random() { gpu.upload(&values).unwrap().into() } else { values.into() }
        };
        let operands = [a.transposed(self.trans_a), b.transposed(self.trans_b)]
            .iter()
            .chain(&c)
            .map(&mut somewhere)
            .collect::<Vec<_>>();

        let c = c.unwrap_or(Array::from_fn(&[], |_| 0.0));
        let exact = a.matmul(&b).zip(&c, |product, c| self.alpha * product + self.beta * c);
        let share = self.dtype.gemm_tolerance(self.a[self.a.len() - 1]);
        let underflow = if self.dtype == F16 { 2_f64.powi(-24) } else { 0.0 };
        let magnitudes = a.map(f64::abs).matmul(&b.map(f64::abs));
        let tolerance =
            magnitudes.zip(&c, |sum, c| share * (self.alpha.abs() * sum + (self.beta * c).abs()) + underflow);

        // A GEMM runs directly, is then captured, and is then replayed.
        for round in ["direct", "captured", "replayed"] {
            let gemm = gpu.gemm(&operands[0], &operands[1]).trans_a(self.trans_a).trans_b(self.trans_b);
            let gemm = operands[2..].iter().fold(gemm, |gemm, c| gemm.c(c)).alpha(self.alpha).beta(self.beta);
            let result = gemm.await.unwrap_or_else(|error| panic!("{self:?}, {round}: {error}"));
            assert_eq!(result.dtype(), self.dtype);
            exact.assert_near(&result, &tolerance, &format!("{self:?}, {round}"));
        }
    }
}

async fn check_all(backend: Backend, cases: impl IntoIterator<Item = Case>) {
    let server = Server::start(backend, "");
    let (gpu, mut random) = (server.client().await, StdRng::seed_from_u64(1));
    for case in cases {
        case.check(&gpu, &mut random).await;
    }
    server.assert_unharmed().await;
}

async fn random_products_agree_with_f64(backend: Backend) {
    check_all(backend, (0..sample(backend, 400)).map(|seed| Case::random(&mut StdRng::seed_from_u64(seed))))
        .await;
}

async fn sizes_that_fill_a_device_agree_with_f64(backend: Backend) {
    let cases = DType::FLOATS.map(|dtype| {
        [
            Case { c: Some(vec![801]), trans_b: true, ..Case::plain(dtype, &[33, 1001], &[1001, 801]) },
            Case {
                c: Some(vec![1024, 256]),
                trans_a: true,
                beta: -0.5,
                ..Case::plain(dtype, &[1024, 128], &[128, 256])
            },
            // The library splits so long a sum among its blocks.
            Case::plain(dtype, &[8, 65_536], &[65_536, 8]),
        ]
    });
    check_all(backend, cases.into_iter().flatten()).await;
}

async fn long_batches_and_tall_matrices_are_whole(backend: Backend) {
    let cases = [
        Case::plain(F32, &[1, 3, 5], &[1, 5, 2]),
        Case { c: Some(vec![70_000, 2, 3]), ..Case::plain(F32, &[70_000, 2, 3], &[70_000, 3, 3]) },
        Case { trans_a: true, ..Case::plain(F16, &[70_000, 3, 3], &[3, 1]) },
        Case::plain(BF16, &[3, 3], &[70_000, 3, 3]),
        Case::plain(F32, &[5_000_000, 1], &[1, 2]),
        Case::plain(F16, &[2, 1], &[1, 5_000_001]),
    ];
    check_all(backend, cases).await;
}

async fn f32_is_not_tf32(backend: Backend) {
    let mut telegpud = crate::support::process::command("telegpud");
    telegpud
        .args(["--backend", backend.name()])
        .env("NVIDIA_TF32_OVERRIDE", "1")
        .stderr(std::process::Stdio::null());
    let daemon = crate::support::process::Daemon::start(&mut telegpud);
    let gpu = Client::connect(&daemon.address).await.unwrap();
    let identity = Array::from_fn(&[512, 512], |index| f64::from(index[0] == index[1]));
    let result = gpu.gemm(filled(F32, &[512, 512], 1024.5), identity.tensor(F32)).await.unwrap();
    identity.map(|_| 1024.5).assert_equals(&result, "1024.5 times the identity");
}

async fn half_precision_accumulates_in_f32(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for (dtype, side) in [(F16, 1), (BF16, 1), (F16, 128), (BF16, 128)] {
        let result =
            gpu.gemm(filled(dtype, &[side, 4096], 1.0), filled(dtype, &[4096, side], 1.0)).await.unwrap();
        Array::from_fn(&[side, side], |_| 4096.0).assert_equals(&result, dtype.name());
    }
    // Each half of the sum is past f16's range, so partial sums kept in f16 would give NaN.
    let halves = Array::from_fn(&[8, 65_536], |index| if index[1] < 32_768 { 256.0 } else { -256.0 });
    let result = gpu.gemm(halves.tensor(F16), filled(F16, &[65_536, 8], 1.0)).await.unwrap();
    assert_eq!(result.to_f64_vec(), [0.0; 64]);
}

async fn operands_that_blas_leaves_unread_cannot_spoil_the_result(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for dtype in DType::FLOATS {
        let (ones, nan) = (filled(dtype, &[9, 9], 1.0), filled(dtype, &[9, 9], f64::NAN));
        assert_eq!(gpu.gemm(&ones, &ones).c(&nan).beta(0.0).await.unwrap().to_f64_vec(), [9.0; 81]);
        assert_eq!(gpu.gemm(&nan, &nan).c(&ones).alpha(0.0).await.unwrap().to_f64_vec(), [1.0; 81]);
        assert!(gpu.gemm(&ones, &ones).c(&nan).await.unwrap().iter_f64().all(f64::is_nan));

        let output = gpu.upload(&nan).unwrap();
        gpu.gemm(&ones, &ones).write_to(&output).unwrap().await.unwrap();
        assert_eq!(output.download().await.unwrap().to_f64_vec(), [9.0; 81]);
    }
}

async fn empty_extents_follow_blas(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for dtype in DType::FLOATS {
        // The next tensor of this size is likely to get this one's memory.
        gpu.upload(&filled(dtype, &[4, 8], 7.0)).unwrap().ready().await.unwrap();
        let no_sum = || gpu.gemm(filled(dtype, &[4, 0], 1.0), filled(dtype, &[0, 8], 1.0));
        assert_eq!(no_sum().await.unwrap().to_f64_vec(), [0.0; 32]);
        assert_eq!(no_sum().c(filled(dtype, &[8], 3.0)).beta(2.0).await.unwrap().to_f64_vec(), [6.0; 32]);

        let no_rows = gpu.gemm(filled(dtype, &[0, 4], 1.0), filled(dtype, &[4, 8], 1.0)).resident().unwrap();
        assert_eq!(no_rows.download().await.unwrap(), filled(dtype, &[0, 8], 0.0));
    }
}

async fn scalars_are_read_in_the_accumulators_type(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let scaled = async |dtype, value, alpha| {
        gpu.gemm(filled(dtype, &[1, 1], value), filled(dtype, &[1, 1], 1.0)).alpha(alpha).await.unwrap()
    };
    assert_eq!(scaled(BF16, 1.0, 0.01).await.to_vec::<telegpu_client::bf16>().unwrap()[0].to_bits(), 0x3C24);
    // The first alpha is past f16's range, and the second is 1 in f32.
    assert_eq!(scaled(F16, 2_f64.powi(-10), 2_f64.powi(20)).await.to_f64_vec(), [1024.0]);
    assert_eq!(scaled(F64, 1.0, 1.0 + 2_f64.powi(-40)).await.to_f64_vec(), [1.0 + 2_f64.powi(-40)]);
}

async fn vectors_multiply_as_in_numpy(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (matrix, vector) = (tensor(F32, &[2, 2], &[1.0, 2.0, 3.0, 4.0]), tensor(F32, &[2], &[10.0, 1.0]));
    assert_eq!(gpu.gemm(&matrix, &vector).await.unwrap(), tensor(F32, &[2], &[12.0, 34.0]));
    assert_eq!(gpu.gemm(&vector, &matrix).await.unwrap(), tensor(F32, &[2], &[13.0, 24.0]));
    assert_eq!(gpu.gemm(&vector, &vector).trans_a(true).await.unwrap(), tensor(F32, &[], &[101.0]));
}

async fn the_output_may_be_any_operand(backend: Backend) {
    let server = Server::start(backend, "");
    let (gpu, mut random) = (server.client().await, StdRng::seed_from_u64(2));
    for overwritten in 0..3 {
        let mut arrays = [(); 3].map(|()| Array::small_integers(&mut random, &[200, 200]));
        let tensors = arrays.each_ref().map(|array| gpu.upload(&array.tensor(F64)).unwrap());
        for _ in 0..3 {
            gpu.gemm(&tensors[0], &tensors[1]).c(&tensors[2]).write_to(&tensors[overwritten]).unwrap();
            arrays[overwritten] = arrays[0].matmul(&arrays[1]).zip(&arrays[2], |product, c| product + c);
        }
        for (array, tensor) in arrays.iter().zip(&tensors) {
            array.assert_equals(
                &tensor.download().await.unwrap(),
                &format!("operand {overwritten} overwritten"),
            );
        }
    }
}

async fn arrays_of_any_layout_convert(backend: Backend) {
    let server = Server::start(backend, "");
    let a = ndarray::array![[1.0_f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let product = server
        .client()
        .await
        .gemm(HostTensor::from_array(&a.t()).unwrap(), HostTensor::from_array(&a).unwrap())
        .await;
    assert_eq!(product.unwrap().to_array::<f32, ndarray::Ix2>().unwrap(), a.t().dot(&a));
}

async fn a_nan_passes_through_a_fused_activation(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let mut hidden = Vec::new();
    for dtype in DType::FLOATS {
        for size in [1, 3, 64] {
            let graph = GraphBuilder::default();
            let x = graph.input("x", dtype, [size, size]);
            x.matmul(x).relu().output("y");
            let launch =
                gpu.build_graph(&graph).unwrap().launch().input("x", filled(dtype, &[size, size], f64::NAN));
            if !launch.await.unwrap().get("y").unwrap().iter_f64().all(f64::is_nan) {
                hidden.push((dtype, size));
            }
        }
    }
    assert_eq!(hidden, []);
}
