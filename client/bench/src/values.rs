//! Values as people write them.

use std::ops::RangeInclusive;
use std::time::Duration;

const MAX_COUNT: usize = 65_536;
pub const MIN_RATE: f64 = 0.001;
pub const MAX_RATE: f64 = 1e9;
pub const LONGEST_TIME: Duration = Duration::from_secs(7 * 24 * 3600);

pub fn count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
    count.ok_or_else(|| format!("write a whole number from 1 to {MAX_COUNT}"))
}

pub fn requests(text: &str) -> Result<u64, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| "write a whole number above 0".to_owned())
}

/// Gives `10%` as 10.
pub fn percentage(text: &str) -> Result<f64, String> {
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse().ok());
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or_else(|| "write a share such as 10%".to_owned())
}

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|rate| (MIN_RATE..=MAX_RATE).contains(rate));
    rate.ok_or_else(|| format!("write requests a second as a number from {MIN_RATE} to {MAX_RATE:e}"))
}

pub fn time(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).ok().filter(|&time| time <= LONGEST_TIME);
    time.ok_or_else(|| "write a time of up to a week with its unit, such as 200us, 50ms or 5s".to_owned())
}

pub fn positive_time(text: &str) -> Result<Duration, String> {
    Some(time(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "write a time above 0".to_owned())
}

pub fn switch(text: &str) -> Result<bool, String> {
    text.to_ascii_lowercase().parse().map_err(|_| "write true or false".to_owned())
}

pub fn lengths(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|length| count(length.trim())) {
        [Ok(first), Ok(last)] if first <= last => Ok(first as u64..=last as u64),
        _ => Err("write a length or a rising range of them, such as 128 or 8-128".to_owned()),
    }
}

/// Picks up to `most` lengths, evenly over a range.
pub fn spread(lengths: RangeInclusive<u64>, most: u64) -> Vec<u64> {
    let (first, last) = lengths.into_inner();
    let steps = (last - first).min(most - 1);
    (0..=steps).map(|step| first + (last - first) * step / steps.max(1)).collect()
}
