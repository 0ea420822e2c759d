//! GEMM on the `gemm` crate. Half-precision operands are widened to f32 a tile at a time.

use std::ops::Range;

use gemm::Parallelism;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use telegpu_compiler::ir::{GemmStep, Matrices};
use telegpu_graph::{DType, Element, F8E4M3, F8E5M2, Result, bf16, f16, with_element};

use super::memory::CapturedBindings;

const TILE: usize = 768;
/// Below this many multiplications, waking other threads costs more than it saves.
const PARALLEL_FROM: usize = 1 << 21;

/// One product of a batch. `output` holds C if there is a `beta`.
struct GemmCall<'a, T> {
    a: Matrix<'a, T>,
    b: Matrix<'a, T>,
    alpha: f64,
    beta: Option<f64>,
    output: &'a mut [T],
}

/// `rows` and `columns` count after the transposition.
#[derive(Clone, Copy)]
struct Matrix<'a, T> {
    values: &'a [T],
    rows: usize,
    columns: usize,
    /// The distance from one stored row to the next.
    pitch: usize,
    transposed: bool,
}

pub fn run(step: &GemmStep, bindings: &CapturedBindings) -> Result<()> {
    match step.a.dtype {
        DType::F64 => for_each_call(step, bindings, || multiply::<f64>),
        DType::F32 => for_each_call(step, bindings, || multiply::<f32>),
        DType::F16 => for_each_call(step, bindings, || Tiles::default().multiplier::<f16>()),
        DType::BF16 => for_each_call(step, bindings, || Tiles::default().multiplier::<bf16>()),
        DType::I8 => multiply_integers(step, bindings),
        _ => with_element!(step.dtype, T => multiply_fp8::<T>(step, bindings)),
    }
}

/// Fills the output with a function of each row of A and each row of the transposed B.
fn for_each_dot<T: Element>(
    step: &GemmStep,
    bindings: &CapturedBindings,
    dot: impl Fn(&[u8], &[u8]) -> T,
) -> Result<()> {
    let [m, n, k, batch] = [step.m, step.n, step.k, step.batch].map(|extent| extent as usize);
    let a = bindings.memory(step.a.place)?;
    let b = bindings.memory(step.b.place)?;
    let output = bindings.memory(step.output)?;
    let a = a.read::<u8>();
    let b = b.read::<u8>();
    let mut output = output.write::<T>();
    for (row, results) in output[..batch * m * n].chunks_exact_mut(n).enumerate() {
        let left = &a[start_of(&step.a, row / m) + row % m * step.a.pitch as usize..][..k];
        let rights = b[start_of(&step.b, row / m)..].chunks(step.b.pitch as usize);
        results.iter_mut().zip(rights).for_each(|(result, right)| *result = dot(left, &right[..k]));
    }
    Ok(())
}

fn start_of(operand: &Matrices, product: usize) -> usize {
    operand.offset as usize + product * operand.stride as usize
}

fn multiply_integers(step: &GemmStep, bindings: &CapturedBindings) -> Result<()> {
    let product = |(&x, &y): (&u8, &u8)| i32::from(x as i8) * i32::from(y as i8);
    for_each_dot(step, bindings, |left, right| left.iter().zip(right).map(product).fold(0, i32::wrapping_add))
}

fn multiply_fp8<T: Element>(step: &GemmStep, bindings: &CapturedBindings) -> Result<()> {
    let decode = |dtype, bits| {
        if dtype == DType::F8E4M3 {
            Element::to_f64(F8E4M3::from_bits(bits))
        } else {
            Element::to_f64(F8E5M2::from_bits(bits))
        }
    };
    let [a, b]: [[f64; 256]; 2] =
        [step.a.dtype, step.b.dtype].map(|dtype| std::array::from_fn(|bits| decode(dtype, bits as u8)));
    let alpha = bindings.scalar(step.alpha, step.dtype);
    let product = |(&x, &y): (&u8, &u8)| a[usize::from(x)] * b[usize::from(y)];
    for_each_dot(step, bindings, |left, right| {
        T::from_f64(alpha * left.iter().zip(right).map(product).sum::<f64>())
    })
}

/// Each thread that takes part of the batch makes itself a multiplier.
fn for_each_call<T: Element, M: FnMut(GemmCall<T>)>(
    step: &GemmStep,
    bindings: &CapturedBindings,
    multiplier: impl Fn() -> M + Send + Sync,
) -> Result<()> {
    let [m, n, k, batch] = [step.m, step.n, step.k, step.batch].map(|extent| extent as usize);
    let a = bindings.memory(step.a.place)?;
    let b = bindings.memory(step.b.place)?;
    let output = bindings.memory(step.output)?;
    let a = a.read::<T>();
    let b = b.read::<T>();
    let mut output = output.write::<T>();
    let output = &mut output[..batch * m * n];
    if let Some(c) = step.c.filter(|&c| c != step.output) {
        output.copy_from_slice(&bindings.memory(c)?.read::<T>()[..batch * m * n]);
    }
    let a = &a[..];
    let b = &b[..];
    let alpha = bindings.scalar(step.alpha, step.dtype);
    let beta = step.c.map(|_| bindings.scalar(step.beta, step.dtype));
    let call = |multiply: &mut M, (index, output)| {
        let a = Matrix::of(a, &step.a, index, [m, k]);
        let b = Matrix::of(b, &step.b, index, [k, n]);
        multiply(GemmCall { a, b, alpha, beta, output })
    };
    // A batch that is too small to share is one piece, which runs on this thread.
    let least_products = PARALLEL_FROM.div_ceil((m * n).saturating_mul(k).max(1));
    output
        .par_chunks_exact_mut(m * n)
        .enumerate()
        .with_min_len(least_products)
        .for_each_init(multiplier, call);
    Ok(())
}

fn multiply<T: Element>(GemmCall { a, b, alpha, beta, output }: GemmCall<T>) {
    let is_large = output.len().saturating_mul(a.columns) >= PARALLEL_FROM;
    if is_large && a.rows == 1 {
        // The library multiplies a vector on one thread, so each thread gets a share of the columns here.
        let share = b.columns.div_ceil(rayon::current_num_threads());
        output.par_chunks_mut(share).enumerate().for_each(|(index, output)| {
            let b = b.strided().columns(index * share, output.len());
            call_library(a.strided(), b, alpha, beta, output, Parallelism::None);
        });
    } else {
        let threads = if is_large { Parallelism::Rayon(0) } else { Parallelism::None };
        call_library(a.strided(), b.strided(), alpha, beta, output, threads);
    }
}

/// A matrix as the library takes it.
#[derive(Clone, Copy)]
struct Strided<'a, T> {
    values: &'a [T],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<T> Strided<'_, T> {
    fn columns(self, first: usize, count: usize) -> Self {
        Self { values: &self.values[first * self.column_stride..], columns: count, ..self }
    }

    fn is_in_bounds(&self) -> bool {
        self.rows == 0
            || self.columns == 0
            || (self.rows - 1) * self.row_stride + (self.columns - 1) * self.column_stride < self.values.len()
    }
}

/// `T` is f32 or f64, and `output` is dense and row-major.
#[allow(unsafe_code)]
#[rustfmt::skip]
fn call_library<T: Element>(
    a: Strided<T>,
    b: Strided<T>,
    alpha: f64,
    beta: Option<f64>,
    output: &mut [T],
    threads: Parallelism,
) {
    assert!(a.is_in_bounds() && b.is_in_bounds() && a.columns == b.rows && output.len() == a.rows * b.columns);
    // The library's alpha scales the output and its beta the product, which is the other way round from BLAS.
    let output_scale = T::from_f64(beta.unwrap_or(0.0));
    // SAFETY: Every element that these extents and strides reach lies in its slice, as was just checked.
    unsafe {
        gemm::gemm(
            a.rows, b.columns, a.columns,
            output.as_mut_ptr(), 1, b.columns as isize, beta.is_some(),
            a.values.as_ptr(), a.column_stride as isize, a.row_stride as isize,
            b.values.as_ptr(), b.column_stride as isize, b.row_stride as isize,
            output_scale, T::from_f64(alpha), false, false, false, threads,
        );
    }
}

impl<'a, T> Matrix<'a, T> {
    fn of(buffer: &'a [T], operand: &Matrices, product: usize, [rows, columns]: [usize; 2]) -> Self {
        let values = &buffer[start_of(operand, product)..];
        Self { values, rows, columns, pitch: operand.pitch as usize, transposed: operand.is_transposed }
    }

    fn strided(self) -> Strided<'a, T> {
        let Self { values, rows, columns, pitch, transposed } = self;
        let [row_stride, column_stride] = if transposed { [1, pitch] } else { [pitch, 1] };
        Strided { values, rows, columns, row_stride, column_stride }
    }

    fn widen<'t>(
        &self,
        rows: &Range<usize>,
        columns: &Range<usize>,
        tile: &'t mut Vec<f32>,
    ) -> Matrix<'t, f32>
    where
        [T]: HalfFloatSliceExt,
    {
        let (lines, within) = if self.transposed { (columns, rows) } else { (rows, columns) };
        tile.resize(lines.len() * within.len(), 0.0);
        for (line, widened) in lines.clone().zip(tile.chunks_exact_mut(within.len())) {
            self.values[line * self.pitch..][within.clone()].convert_to_f32_slice(widened);
        }
        Matrix {
            values: tile,
            rows: rows.len(),
            columns: columns.len(),
            pitch: within.len(),
            transposed: self.transposed,
        }
    }
}

#[derive(Default)]
struct Tiles {
    a: Vec<f32>,
    b: Vec<f32>,
    sums: Vec<f32>,
}

impl Tiles {
    fn multiplier<T: Element>(mut self) -> impl FnMut(GemmCall<T>)
    where
        [T]: HalfFloatSliceExt,
    {
        move |mut call| {
            for rows in tiles(call.a.rows) {
                tiles(call.b.columns).for_each(|columns| self.finish_tile(&mut call, &rows, &columns));
            }
        }
    }

    fn finish_tile<T: Element>(&mut self, call: &mut GemmCall<T>, rows: &Range<usize>, columns: &Range<usize>)
    where
        [T]: HalfFloatSliceExt,
    {
        self.sums.resize(rows.len() * columns.len(), 0.0);
        for inner in tiles(call.a.columns) {
            multiply(GemmCall {
                a: call.a.widen(rows, &inner, &mut self.a),
                b: call.b.widen(&inner, columns, &mut self.b),
                alpha: call.alpha,
                beta: (inner.start > 0).then_some(1.0),
                output: &mut self.sums,
            });
        }
        for (row, sums) in rows.clone().zip(self.sums.chunks_exact_mut(columns.len())) {
            let output = &mut call.output[row * call.b.columns..][columns.clone()];
            if let Some(beta) = call.beta {
                sums.iter_mut().zip(&*output).for_each(|(sum, c)| *sum += (beta * c.to_f64()) as f32);
            }
            output.convert_from_f32_slice(sums);
        }
    }
}

fn tiles(extent: usize) -> impl Iterator<Item = Range<usize>> {
    (0..extent).step_by(TILE).map(move |start| start..extent.min(start + TILE))
}
