//! GEMM on int8, fp8 and TF32.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use telegpu_client::DType::*;
use telegpu_client::Reason;

use crate::support::{Backend, Server, assert_refused, filled, on_both_backends, sample};
use telegpu_reference::{Array, narrowed};

on_both_backends!(eight_bit_products_of_any_size_are_exact, int8_sums_in_i32, tf32_is_only_on_request);

/// Small integers and scalars keep every sum exact, even in fp8's shorter accumulator.
async fn eight_bit_products_of_any_size_are_exact(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    for seed in 0..sample(backend, 120) {
        let random = &mut StdRng::seed_from_u64(seed);
        let types = [
            [I8, I8, I32],
            [I8, I8, I32],
            [F8E4M3, F8E4M3, F32],
            [F8E5M2, F8E4M3, F16],
            [F8E4M3, F8E5M2, F32],
            [F8E4M3, F8E4M3, BF16],
        ];
        let [left, right, result] = *types.choose(random).unwrap();
        let [m, n, k] = [(); 3].map(|()| *[0, 1, 3, 3, 5, 16, 16, 17, 32, 33].choose(random).unwrap());
        let batch = vec![2; random.random_range(0..3)];
        let [a, b] = [[m, k], [k, n]]
            .map(|matrix| [narrowed(random, &batch), matrix.to_vec()].concat())
            .map(|shape| Array::small_integers(random, &shape));
        let c = Array::small_integers(random, &[n]);
        let ([alpha, beta], [trans_a, trans_b]) = (
            [(); 2].map(|()| *[1.0, 0.0, 1.0, -2.0].choose(random).unwrap()),
            [(); 2].map(|()| random.random()),
        );
        let scale = if result == I32 { 1.0 } else { 0.5 };
        let product = a.matmul(&b).map(|sum| alpha * scale * scale * sum);
        let exact = product.zip(&c, |product, c| product + beta * c);
        let tolerance = product.zip(&exact, |product, exact| {
            result.unit_roundoff() * (product.abs() + exact.abs()) * f64::from(result != F32)
        });
        for round in ["direct", "captured"] {
            let gemm = gpu
                .gemm(a.transposed(trans_a).tensor(left), b.transposed(trans_b).tensor(right))
                .trans_a(trans_a)
                .trans_b(trans_b);
            let case = format!("seed {seed}, {round}: {left} {:?} by {right} {:?}", a.shape, b.shape);
            let got = gemm
                .c(c.tensor(result))
                .alpha(alpha)
                .beta(beta)
                .scales(scale, scale)
                .output_dtype(result)
                .await;
            exact.assert_near(&got.unwrap_or_else(|error| panic!("{case}: {error}")), &tolerance, &case);
        }
    }
}

async fn int8_sums_in_i32(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let gemm = || gpu.gemm(filled(I8, &[2, 4099], -128.0), filled(I8, &[4099, 3], 127.0));
    // Past 2²⁴, where f32 could not hold it.
    assert_eq!(
        gemm().alpha(3.0).c(filled(I32, &[], 1.0)).await.unwrap(),
        filled(I32, &[2, 3], -199_900_031.0)
    );
    assert_refused(gemm().alpha(0.5).await, Reason::InvalidRequest, "that i32 can hold");
    assert_refused(
        gpu.gemm(filled(F8E5M2, &[1], 1.0), filled(F8E5M2, &[1], 1.0)).await,
        Reason::TypeMismatch,
        "make one operand f8e4m3",
    );
    let wide = gpu.gemm(filled(I64, &[2], 3e9), filled(I64, &[2], 1.0)).await;
    assert_eq!(wide, Ok(filled(I64, &[], 6e9)));
}

async fn tf32_is_only_on_request(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let identity = Array::from_fn(&[512, 512], |index| f64::from(index[0] == index[1])).tensor(F32);
    let first = async |tf32| {
        gpu.gemm(filled(F32, &[512, 512], 1024.25), &identity).tf32(tf32).await.unwrap().to_f64_vec()[0]
    };
    // Cards before sm_80, and the CPU, have no TF32.
    let has_tf32 = server
        .device()
        .await
        .architecture
        .strip_prefix("sm_")
        .is_some_and(|number| number.parse::<u32>().unwrap() >= 80);
    assert_eq!([first(true).await, first(false).await], [if has_tf32 { 1024.0 } else { 1024.25 }, 1024.25]);
}
