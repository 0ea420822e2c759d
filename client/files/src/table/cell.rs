//! What one cell of a text matrix holds.

use std::borrow::Cow;

use crate::hints::Decimal;

/// R, SQL, pandas and people mark a missing value with these.
const MISSING: [&str; 9] = ["na", "n/a", "<na>", "null", "none", "nat", "?", "-", "."];
pub const SPREADSHEET_ERRORS: [&str; 9] =
    ["#SPILL!", "#CALC!", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];
/// These currencies may stand before an amount. With no space between, only a list tells them from a label's stem.
const CURRENCIES: [&str; 24] = [
    "usd", "eur", "gbp", "jpy", "cny", "rmb", "inr", "chf", "cad", "aud", "nzd", "hkd", "sgd", "krw", "sek",
    "nok", "dkk", "pln", "brl", "mxn", "rub", "rs", "rp", "kr",
];
const SPACES_IN_NUMBERS: [char; 5] = ['\u{A0}', '\u{2009}', '\u{202F}', '\'', '’'];

/// Reads a number with a decimal point and no marks of thousands. One that is too large for f64 is no number.
pub fn float(word: &str) -> Option<f64> {
    let value: f64 =
        word.parse().or_else(|_| word.replace('−', "-").replace(['d', 'D'], "e").parse()).ok()?;
    (value.is_finite() || !word.contains(|digit: char| digit.is_ascii_digit())).then_some(value)
}

/// Spells the cell with a decimal point and no marks of thousands. Gives `None` if its marks are misplaced.
pub fn plain(cell: &str, decimal: Decimal) -> Option<Cow<'_, str>> {
    if let Some((_, digit)) =
        [("false", "0"), ("true", "1")].iter().find(|(word, _)| cell.eq_ignore_ascii_case(word))
    {
        return Some(Cow::Borrowed(digit));
    }
    let (mark, grouping) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    // A plain space parts thousands only where commas are decimal, and columns far more often.
    let is_grouping = |sign| {
        sign == grouping || SPACES_IN_NUMBERS.contains(&sign) || (sign == ' ' && decimal == Decimal::Comma)
    };
    if !cell.contains(|sign| is_grouping(sign) || sign == ',' || sign == '−') {
        return Some(cell.into());
    }
    let mut groups = cell.split(mark).next()?.split(is_grouping).peekable();
    let first = groups.next()?.trim_start_matches(['+', '-', '−']);
    let is_grouped = groups.peek().is_some();
    let is_well_grouped = first.len() <= 3
        && is_digits(first)
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && is_digits(group));
    let has_marks_in_fraction =
        cell.split_once(mark).is_some_and(|(_, fraction)| fraction.contains(is_grouping));
    (!has_marks_in_fraction && (!is_grouped || is_well_grouped))
        .then(|| cell.replace(is_grouping, "").replace(mark, ".").replace('−', "-").into())
}

pub fn number(cell: &str, decimal: Decimal) -> Option<f64> {
    float(&plain(cell, decimal)?)
}

/// Whether the cell is a number with either decimal mark.
pub fn is_number(cell: &str) -> bool {
    [Decimal::Point, Decimal::Comma].iter().any(|&decimal| number(cell, decimal).is_some())
}

/// Gives the decimal mark, if the cell is a number with only one of the two.
pub fn only_mark(cell: &str) -> Option<Decimal> {
    match (number(cell, Decimal::Point), number(cell, Decimal::Comma)) {
        (Some(_), None) => Some(Decimal::Point),
        (None, Some(_)) => Some(Decimal::Comma),
        _ => None,
    }
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit())
}

/// Whether the cell is a number that is not written as an integer.
pub fn is_float(cell: &str) -> bool {
    is_number(cell) && cell.contains(['.', ',', 'e', 'E', 'n', 'N'])
}

/// Whether the cell is a name or a date, which can be left out without losing a value.
/// An amount such as `5kg`, `$5`, `about 1.5` or `tensor(2)` is not, and neither is the mark of a missing value.
pub fn is_label(cell: &str) -> bool {
    // NumPy 2 prints a scalar with its type, as in `np.float64(1.5)`.
    let is_numpy_scalar = cell.starts_with("np.") && cell.ends_with(')');
    if cell.is_empty() || is_number(cell) || is_numpy_scalar {
        return false;
    }
    let Some(first_digit) = cell.find(char::is_numeric) else {
        return !MISSING.iter().any(|mark| cell.eq_ignore_ascii_case(mark))
            && !SPREADSHEET_ERRORS.contains(&cell);
    };
    let (before, rest) = cell.split_at(first_digit);
    if !before.contains(char::is_alphabetic) {
        return is_date(cell);
    }
    let stem = before.trim_end_matches([' ', '.', '-']);
    // `rs123` is how geneticists name a variant.
    let is_variant = before == "rs";
    let is_currency = before.contains(['$', '€', '£', '¥', '₹', '₩', '₽'])
        || (!is_variant && is_number(rest) && CURRENCIES.iter().any(|name| stem.eq_ignore_ascii_case(name)))
        || matches!(before.as_bytes(), [b'A'..=b'Z', b'A'..=b'Z', b'A'..=b'Z', b' ']);
    let is_wrapped =
        before.trim_end_matches(['[', '-']).ends_with('(') && !before.contains(' ') && rest.ends_with(')');
    let is_amount = is_currency || is_wrapped || (is_float(rest) && !before.ends_with(char::is_alphabetic));
    !is_amount && !SPREADSHEET_ERRORS.contains(&cell)
}

/// Whether a column of labels could as well be amounts in a currency that no list knows. That is so if all are numbers
/// behind one short sign, such as `RM500` or `zł 75`, and those numbers do not simply count.
pub fn may_be_amounts<'a>(labels: impl Iterator<Item = &'a str>) -> bool {
    let parts = labels.filter(|label| !label.is_empty()).map(sign_and_amount);
    let Some(parts) = parts.collect::<Option<Vec<_>>>() else { return false };
    let counts = match parts[..] {
        [(_, only)] => only <= 1.0,
        _ => parts.windows(2).all(|pair| pair[1].1 == pair[0].1 + 1.0),
    };
    !counts && parts.iter().all(|(sign, _)| *sign == parts[0].0)
}

fn sign_and_amount(label: &str) -> Option<(&str, f64)> {
    const LONGEST_SIGN: usize = 3;
    /// These begin the names of records and of genetic variants.
    const STEMS: [&str; 4] = ["id", "ID", "Id", "rs"];
    let signed = label.trim_start_matches(['(', '-', '−']).trim_end_matches([')', '/', '-']);
    let (before, digits) = signed.split_at(signed.find(|digit: char| digit.is_ascii_digit())?);
    let sign = before.trim_end_matches(|mark: char| mark.is_whitespace() || ['.', '/'].contains(&mark));
    let shortest_sign = if sign == before { 2 } else { 1 };
    let is_sign = (shortest_sign..=LONGEST_SIGN).contains(&sign.chars().count())
        && sign.chars().all(char::is_alphabetic)
        && !STEMS.contains(&sign);
    let is_padded = matches!(digits.as_bytes(), [b'0', b'0'..=b'9', ..]);
    let amount = number(digits, Decimal::Point).or_else(|| number(digits, Decimal::Comma))?;
    (is_sign && !is_padded).then_some((sign, amount))
}

/// Whether the cell starts with a date or a time of three parts, such as `2024-01-30`.
pub fn is_date(cell: &str) -> bool {
    let start = cell.split([' ', 'T']).next().unwrap_or_default();
    ['-', '/', '.', ':']
        .into_iter()
        .any(|sign| start.split(sign).count() == 3 && start.split(sign).all(is_digits))
}
