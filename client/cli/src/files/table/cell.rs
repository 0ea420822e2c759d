//! What one cell of a text matrix holds.

use crate::files::hints::Decimal;

/// Marks of a missing value, as R, SQL, pandas and people write them. A spreadsheet's errors start with `#`.
const MISSING: [&str; 9] = ["na", "n/a", "<na>", "null", "none", "nat", "?", "-", "."];
const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];
const SPACES_IN_NUMBERS: [char; 5] = ['\u{A0}', '\u{2009}', '\u{202F}', '\'', '’'];

/// With a point, and nothing between its digits. One that is too large for f64 is none.
pub fn float(word: &str) -> Option<f64> {
    let value: f64 =
        word.parse().or_else(|_| word.replace('−', "-").replace(['d', 'D'], "e").parse()).ok()?;
    (value.is_finite() || !word.contains(|digit: char| digit.is_ascii_digit())).then_some(value)
}

pub fn number(cell: &str, decimal: Decimal) -> Option<f64> {
    let (mark, grouping) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    if let Some(value) = (!cell.contains(grouping) && !cell.contains(',')).then(|| float(cell)).flatten() {
        return Some(value);
    }
    if let Some(truth) = ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word)) {
        return Some(truth as f64);
    }
    let (whole, fraction) = cell.split_once(mark).unwrap_or((cell, ""));
    // A plain space parts thousands only where commas are decimal, and columns far more often.
    let is_grouping = |sign| {
        sign == grouping || SPACES_IN_NUMBERS.contains(&sign) || (sign, decimal) == (' ', Decimal::Comma)
    };
    let groups = Vec::from_iter(whole.split(is_grouping));
    let is_digits = |group: &str| group.bytes().all(|digit| digit.is_ascii_digit());
    let first = groups[0].trim_start_matches(['+', '-', '−']);
    let is_grouped = (1..=3).contains(&first.len())
        && is_digits(first)
        && !first.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3 && is_digits(group));
    let point = if cell.contains(mark) { "." } else { "" };
    (groups.len() == 1 || is_grouped)
        .then(|| float(&format!("{}{point}{fraction}", groups.concat())))
        .flatten()
}

/// With either mark.
pub fn is_number(cell: &str) -> bool {
    [Decimal::Point, Decimal::Comma].iter().any(|&decimal| number(cell, decimal).is_some())
}

/// Text that nobody meant as a value. A number with a unit or a slip is not: it must be refused, and never dropped.
pub fn is_label(cell: &str) -> bool {
    let is_missing =
        || MISSING.iter().any(|mark| cell.eq_ignore_ascii_case(mark)) || SPREADSHEET_ERRORS.contains(&cell);
    let looks_numeric = || {
        let is_ornament =
            |sign: char| SPACES_IN_NUMBERS.contains(&sign) || " .,;\t%$€£¥\u{FFFD}()[]{}=\"".contains(sign);
        let bare = cell.replace(is_ornament, "");
        bare.contains(|digit: char| digit.is_ascii_digit())
            && (bare.trim_end_matches(['-', 'i', 'j']).replace('−', "-").parse::<f64>().is_ok()
                || !bare.contains(|sign: char| !sign.is_numeric()))
    };
    !(cell.is_empty() || is_number(cell) || is_missing() || looks_numeric())
}

/// Written as programs write a float, and never an integer.
pub fn is_written_as_float(cell: &str) -> bool {
    !is_label(cell) && cell.contains(['.', ',', 'e', 'E', 'n', 'N'])
}
