//! Figures for people: three digits, and a unit that suits them.

use std::time::Duration;

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

pub fn number(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

pub fn time(microseconds: f64) -> String {
    match microseconds {
        ..0.005 => "0 µs".to_owned(),
        ..999.5 => format!("{} µs", number(microseconds)),
        ..999_500.0 => format!("{} ms", number(microseconds / 1e3)),
        _ => format!("{} s", number(microseconds / 1e6)),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
