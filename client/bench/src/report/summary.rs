//! The words and tables that the terminal and the HTML page share.

use super::contents::Report;
use crate::baseline::Change;
use crate::load::{Figures, Latency};
use crate::run::{BatchSizes, Run};
use crate::units::{counted, number, percent, time};

pub struct Table {
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

type Column = (&'static str, fn(&Figures) -> Option<String>);

const COLUMNS: [Column; 10] = [
    ("requests", |figures| Some(figures.requests.to_string())),
    ("per second", |figures| Some(number(figures.requests_per_second))),
    ("TFLOP/s", |figures| figures.tflop_per_second.map(number)),
    ("GB/s", |figures| figures.gb_per_second.map(number)),
    ("tokens/s", |figures| figures.tokens_per_second.map(number)),
    ("p50", |figures| figures.latency_us.map(|latency| time(latency.p50))),
    ("p99", |figures| figures.latency_us.map(|latency| time(latency.p99))),
    ("max", |figures| figures.latency_us.map(|latency| time(latency.max))),
    ("errors", |figures| Some(figures.errors.to_string())),
    ("shed", |figures| Some(figures.shed.to_string())),
];

impl Table {
    /// Columns that no row has are left out.
    fn of<'a>(head: &'static str, rows: impl Iterator<Item = (String, &'a Figures)>) -> Self {
        let rows = Vec::from_iter(rows);
        let columns =
            COLUMNS.iter().filter(|(_, cell)| rows.iter().any(|(_, figures)| cell(figures).is_some()));
        let columns = Vec::from_iter(columns);
        let row = |(name, figures): (String, &Figures)| {
            let cells = columns.iter().map(|(_, cell)| cell(figures).unwrap_or_else(|| "-".to_owned()));
            [name].into_iter().chain(cells).collect()
        };
        let headings = [head].into_iter().chain(columns.iter().map(|&&(head, _)| head)).collect();
        Self { headings, rows: rows.into_iter().map(row).collect() }
    }
}

impl Report {
    pub(super) fn runs_table(&self) -> Table {
        let mut table = Table::of(
            "run",
            self.runs.iter().zip(1..).map(|(run, number)| (run.title(number), &run.figures)),
        );
        table.headings.push("remarks");
        for (position, (row, run)) in table.rows.iter_mut().zip(&self.runs).enumerate() {
            let passed = self.search.as_ref().and_then(|search| search.passed[position]);
            let remarks = [
                passed.map(|has_passed| if has_passed { "passed" } else { "failed" }),
                (run.check.wrong > 0).then_some("WRONG ANSWERS"),
                (run.unsent > 0).then_some("fell behind"),
                run.tester.bottleneck.then_some("tester was the bottleneck"),
                (!run.is_complete).then_some("stopped early"),
            ];
            row.push(Vec::from_iter(remarks.into_iter().flatten()).join(", "));
        }
        table
    }

    pub(super) fn search_result(&self) -> Option<String> {
        let search = self.search.as_ref()?;
        let bound = time(search.p99_bound_us);
        let Some(rate) = search.highest_rate else {
            return Some(format!("highest rate with a p99 within {bound}: none was found"));
        };
        let interval = match search.interval {
            [Some(low), Some(high)] => format!("between {low} and {high}"),
            [Some(low), None] => format!("at least {low}"),
            [None, Some(high)] => format!("below {high}"),
            [None, None] => "anywhere, as results were mixed".to_owned(),
        };
        Some(format!("highest rate with a p99 within {bound}: {rate} a second; the edge lies {interval}"))
    }

    pub(super) fn changes_table(&self) -> Table {
        let row = |change: &Change| {
            let show = if change.figure.is_latency() { time } else { number };
            vec![
                format!("{} {}", change.run, change.figure.name()).trim_start().to_owned(),
                show(change.baseline),
                show(change.now),
                format!("{:+.1}%", change.percent),
                change.spread_percent.map_or("unknown".to_owned(), |spread| format!("±{spread:.1}%")),
                if change.is_regression { "REGRESSION" } else { "" }.to_owned(),
            ]
        };
        Table {
            headings: vec!["figure", "baseline", "now", "change", "spread", ""],
            rows: self.changes.iter().map(row).collect(),
        }
    }
}

impl Run {
    /// Repeats of a lone run have no name, so they go by their numbers.
    pub(super) fn title(&self, number: usize) -> String {
        if self.name.is_empty() { number.to_string() } else { self.name.clone() }
    }

    pub(super) fn seconds_table(&self) -> Table {
        Table::of("second", self.seconds.iter().map(|row| (row.second.to_string(), &row.figures)))
    }

    pub(super) fn tokens_table(&self) -> Table {
        Table::of("token", self.tokens.iter().map(|token| (format!("line {}", token.line), &token.figures)))
    }

    pub(super) fn mix_table(&self) -> Table {
        Table::of("request", self.mix.iter().map(|part| (part.name.clone(), &part.figures)))
    }

    /// Gives the lines of the summary, each with its heading.
    pub(super) fn summary(&self) -> Vec<(&'static str, String)> {
        let Figures { requests, succeeded, errors, shed, .. } = self.figures;
        let mut lines = vec![
            ("workload", self.label.clone()),
            ("device", Vec::from_iter(self.devices.iter().map(String::as_str)).join(", ")),
            ("load", self.load_line()),
            (
                "requests",
                format!(
                    "{requests} in {} s: {succeeded} succeeded, {errors} failed, {shed} shed",
                    number(self.elapsed_s)
                ),
            ),
            ("throughput", self.throughput_line()),
        ];
        lines.retain(|(_, line)| !line.is_empty());
        lines.extend(self.batch_size.map(|BatchSizes { mean, p50, max }| {
            ("batch size", format!("mean {}, p50 {p50}, max {max}", number(mean)))
        }));
        lines.extend(self.figures.latency_us.map(|Latency { min, p50, p90, p99, p999, max, .. }| {
            let named =
                [("min", min), ("p50", p50), ("p90", p90), ("p99", p99), ("p99.9", p999), ("max", max)];
            ("latency", times(&named))
        }));
        let mean = self.figures.latency_us.zip(self.split_us);
        lines.extend(mean.map(|(latency, split)| {
            ("mean", format!("{}: {}", time(latency.mean), times(&split.present_parts())))
        }));
        if self.longest_outage_s > 0.0 {
            lines.push((
                "outage",
                format!("requests failed for up to {} in a row", time(1e6 * self.longest_outage_s)),
            ));
        }
        for (heading, causes) in [("failed", &self.errors_by_reason), ("shed", &self.shed_by_reason)] {
            lines.extend(causes.iter().map(|(reason, cause)| {
                (heading, format!("{} {reason}: {}", cause.count, cause.first_message))
            }));
        }
        lines.push((
            "checked",
            match self.check.checked {
                0 if self.check.method.starts_with("none") => self.check.method.clone(),
                checked => format!(
                    "{}, {} wrong, {}",
                    counted(checked, "answer"),
                    self.check.wrong,
                    self.check.method
                ),
            },
        ));
        let verdict = if self.tester.bottleneck { "THE BOTTLENECK" } else { "kept up" };
        lines.push((
            "tester",
            format!("{verdict}; its busiest thread was {} busy", percent(self.tester.busy)),
        ));
        lines
    }

    fn load_line(&self) -> String {
        let load = &self.load;
        let pace = match load.rate {
            Some(rate) => format!("{rate} a second, {}", load.pace),
            None if load.pace == "closed" => "closed loop".to_owned(),
            None => "at the file's times".to_owned(),
        };
        let [clients, connections, threads] =
            [(load.clients, "client"), (load.connections, "connection"), (load.threads, "thread")]
                .map(|(count, noun)| counted(count as u64, noun));
        let independent = if load.independent { ", independent" } else { "" };
        format!("{pace}; {clients} at depth {}{independent}; {connections}, {threads}", load.depth)
    }

    fn throughput_line(&self) -> String {
        let Figures { requests_per_second, tflop_per_second, gb_per_second, tokens_per_second, .. } =
            self.figures;
        let rates = [
            (Some(requests_per_second), "requests/s"),
            (tflop_per_second, "TFLOP/s"),
            (gb_per_second, "GB/s"),
            (tokens_per_second, "tokens/s"),
        ];
        Vec::from_iter(rates.iter().filter_map(|&(rate, unit)| Some(format!("{} {unit}", number(rate?)))))
            .join(", ")
    }
}

fn times(named: &[(&str, f64)]) -> String {
    Vec::from_iter(named.iter().map(|&(name, value)| format!("{name} {}", time(value)))).join(", ")
}
