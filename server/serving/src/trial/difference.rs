//! How far a trial's results lie from those that were expected.

use telegpu_graph::{Error, HostTensor, Result};

/// The difference that is reported for results which cannot be subtracted, such as a NaN in place of a number.
pub const WHOLLY_DIFFERENT: f64 = 1.0;

/// The outputs that one request was expected to give, and those that it gave.
pub type Pair = (Vec<HostTensor>, Vec<HostTensor>);

/// Whether rounding is coarse enough to change which of two close scores wins, and with it an integer output.
#[derive(Clone, Copy, PartialEq)]
pub enum Ties {
    Hold,
    MayFlip,
}

/// Returns the relative error of the worst output of the worst request. It runs on a blocking thread, since
/// outputs can be large.
pub async fn measure(pairs: Vec<Pair>, ties: Ties) -> Result<f64> {
    tokio::task::spawn_blocking(move || worst(&pairs, ties)).await.map_err(Error::internal)
}

fn worst(pairs: &[Pair], ties: Ties) -> f64 {
    let Some((outputs, _)) = pairs.first() else { return 0.0 };
    let has_floats = outputs.iter().any(|output| output.dtype().is_float());
    let of_output = |output: usize| {
        let results = Vec::from_iter(pairs.iter().map(|(expected, got)| (&expected[output], &got[output])));
        if results.iter().any(|(expected, got)| expected.spec() != got.spec()) {
            WHOLLY_DIFFERENT
        } else if outputs[output].dtype().is_float() {
            relative_error(&results)
        } else if ties == Ties::MayFlip && has_floats {
            0.0
        } else {
            share_changed(&results, ties)
        }
    };
    (0..outputs.len()).map(of_output).fold(0.0, f64::max)
}

/// Returns the largest ratio of an error's norm to the norm of the expected result.
fn relative_error(results: &[(&HostTensor, &HostTensor)]) -> f64 {
    let measured: Option<Vec<_>> =
        results.iter().map(|(expected, got)| error_and_size(expected, got)).collect();
    let Some(measured) = measured else { return WHOLLY_DIFFERENT };
    // A single score can lie near zero by chance, so no result's norm counts as smaller than the median.
    let mut sizes = Vec::from_iter(measured.iter().map(|&(_, size)| size));
    sizes.sort_by(f64::total_cmp);
    let usual_size = sizes[sizes.len() / 2];
    let relative = |&(error, size): &(f64, f64)| {
        let share = if error == 0.0 { 0.0 } else { error / size.max(usual_size) };
        if share.is_finite() { share } else { WHOLLY_DIFFERENT }
    };
    measured.iter().map(relative).fold(0.0, f64::max)
}

/// Returns the root mean squares of the error and of the expected values, or `None` if the two differ at a
/// value that is not finite.
fn error_and_size(expected: &HostTensor, got: &HostTensor) -> Option<(f64, f64)> {
    /// A masked score is at or below this value. Such scores are left out, since they would swamp all the others.
    const MASKED: f64 = -1e4;
    let mut error = 0.0;
    let mut size = 0.0;
    for (expected, got) in expected.iter_f64().zip(got.iter_f64()) {
        if expected == got && (expected <= MASKED || expected.is_infinite()) {
            continue;
        }
        if !expected.is_finite() || !got.is_finite() {
            return None;
        }
        error += (expected - got) * (expected - got);
        size += expected * expected;
    }
    let count = expected.spec().elements().max(1) as f64;
    Some(((error / count).sqrt(), (size / count).sqrt()))
}

/// Returns the fraction of elements that changed. It serves labels and flags, whose numeric distance means nothing.
fn share_changed(results: &[(&HostTensor, &HostTensor)], ties: Ties) -> f64 {
    let mut changed = 0_usize;
    let mut count = 0;
    for (expected, got) in results {
        let element_bytes = expected.dtype().size();
        let elements = expected.bytes().chunks(element_bytes).zip(got.bytes().chunks(element_bytes));
        count += elements.len();
        changed += elements.filter(|(expected, got)| expected != got).count();
    }
    let forgiven = usize::from(ties == Ties::MayFlip);
    changed.saturating_sub(forgiven) as f64 / count.max(1) as f64
}
