//! The check of the demo, on results that a working device never gives.

use telegpu_server::demo::{judge, relative_error};

#[test]
fn a_wrong_or_missing_result_fails_the_demo() {
    let passes = |result: [f64; 2]| judge(relative_error(&result, &[3.0, 4.0])).is_ok();
    assert!(passes([3.0, 4.000_004]));
    assert!(!passes([3.0, 4.000_006]));
    assert!(!passes([3.0, f64::NAN]));
}
