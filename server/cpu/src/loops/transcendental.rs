//! The exponential and the functions that are built on it, for f32, in a form that vectorises.
//!
//! The system's library takes one number at a time, which would be most of a transformer's time. These work in f64 to
//! about ten digits, so a result is within one step of the exact one. Each multiply-add is fused or not as it is
//! written, so they give the same bits on every processor.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use telegpu_graph::ops::Elementwise;

use super::vectors::with_widest_vectors;

/// Fills `out` with the function of each `x`. Returns `false`, and does nothing, if the function is none of these.
pub fn apply(function: Elementwise, out: &mut [f32], x: &[f32]) -> bool {
    macro_rules! each {
        ($function:ident) => {
            with_widest_vectors(
                #[inline(always)]
                || {
                    for (out, &x) in out.iter_mut().zip(x) {
                        *out = $function(x.into()) as f32;
                    }
                },
            )
        };
    }
    match function {
        Elementwise::Exp => each!(exp),
        Elementwise::Sigmoid => each!(sigmoid),
        Elementwise::Tanh => each!(tanh),
        Elementwise::Erf => each!(erf),
        Elementwise::Gelu => each!(gelu),
        Elementwise::GeluTanh => each!(gelu_by_tanh),
        _ => return false,
    }
    true
}

/// The coefficients start with the constant one.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, coefficients: [f64; N]) -> f64 {
    coefficients[..N - 1].iter().rfold(coefficients[N - 1], |sum, &coefficient| sum.mul_add(x, coefficient))
}

#[inline(always)]
fn exp(x: f64) -> f64 {
    /// Past this, a result is far outside the range of f32.
    const LIMIT: f64 = 700.0;
    /// Adding this rounds a number to an integer, and leaves that plus the exponent's bias in the lowest bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64 + 1023.0;
    const FACTORIALS: [f64; 10] = [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40_320.0, 362_880.0];
    let bounded = x.clamp(-LIMIT, LIMIT);
    let rounded = bounded * LOG2_E + ROUNDER;
    let rest = bounded - (rounded - ROUNDER) * LN_2;
    let power_of_two = f64::from_bits(rounded.to_bits() << 52);
    let result = power_of_two * polynomial(rest, FACTORIALS.map(f64::recip));
    if x < -LIMIT { 0.0 } else { result }
}

#[inline(always)]
fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn tanh(x: f64) -> f64 {
    let power = exp(2.0 * x);
    if x.abs() < 1e-5 { x } else { (power - 1.0) / (power + 1.0) }
}

/// Returns `1 - erf(|x|)`, with all of its digits even where it is tiny.
#[inline(always)]
fn erf_tail(x: f64) -> f64 {
    /// These interpolate `erfc(x)·exp(x²)/t` at the Chebyshev points of `t = 3/(3 + x)`, for x from 0 to 11.
    const COEFFICIENTS: [f64; 12] = [
        0.188_067_450_036_136_23,
        0.187_947_565_207_168_27,
        0.179_021_198_713_743_08,
        0.146_607_032_033_205_38,
        0.174_992_602_215_218_2,
        -0.064_594_056_667_128_46,
        0.420_394_458_131_056_3,
        -0.568_503_799_219_177_6,
        0.674_713_645_262_188_9,
        -0.495_757_517_853_194_6,
        0.184_630_996_065_775_65,
        -0.027_519_573_963_823_065,
    ];
    let t = 3.0 / (3.0 + x.abs());
    exp(-x * x) * t * polynomial(t, COEFFICIENTS)
}

#[inline(always)]
fn erf(x: f64) -> f64 {
    let near_zero = FRAC_2_SQRT_PI * x * polynomial(x * x, [1.0, -1.0 / 3.0, 1.0 / 10.0, -1.0 / 42.0]);
    let elsewhere = (1.0 - erf_tail(x)).copysign(x);
    if x.abs() < 0.125 { near_zero } else { elsewhere }
}

#[inline(always)]
fn gelu(x: f64) -> f64 {
    let tail = 0.5 * erf_tail(x * FRAC_1_SQRT_2);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
fn gelu_by_tanh(x: f64) -> f64 {
    x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x))
}
