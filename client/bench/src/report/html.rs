//! The report as one page that needs no other file, no network and no script.

use std::fmt::{self, Display, Write};

use anyhow::Result;
use plotters::style::RGBColor;
use telegpu_graph::printable;

use super::contents::Report;
use super::plot::{COLOURS, Line, Plot, Scale};
use super::summary::Table;
use crate::load::{Figures, Latency};
use crate::run::Run;
use crate::run::Split;
use crate::units::{number, time};

const LONGEST_TICK: usize = 8;

/// Escapes text for the page. Everything that is not markup must go through it.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&html_escape::encode_quoted_attribute(&printable(self.0)))
    }
}

pub fn render(report: &Report) -> Result<String> {
    let mut page = String::new();
    let workload = report.workload;
    writeln!(
        page,
        r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>telegpu bench {workload}</title>
<style>{}</style>
<header><h1>telegpu bench {workload}</h1><p>{}, {}</p></header>"#,
        include_str!("page.css"),
        Text(&report.server),
        humantime::format_rfc3339_seconds(std::time::SystemTime::now()),
    )?;
    paragraphs(&mut page, "failure", &report.failures)?;
    paragraphs(&mut page, "result", report.search_result().as_slice())?;
    table(&mut page, &report.changes_table())?;
    if report.runs.is_empty() {
        run(&mut page, &report.headline)?;
    } else {
        overview(&mut page, report)?;
    }
    Ok(page + "</html>\n")
}

fn overview(page: &mut String, report: &Report) -> Result<()> {
    let mut runs = report.runs_table();
    runs.headings.insert(0, "#");
    for (row, number) in runs.rows.iter_mut().zip(1..) {
        row.insert(0, format!("{number}"));
    }
    table(page, &runs)?;
    page.push_str("<div class=plots>");
    compare(page, report)?;
    page.push_str("</div><h2>Each run</h2>\n");
    for (each, number) in report.runs.iter().zip(1..) {
        let open = if each.name == report.headline.name { " open" } else { "" };
        writeln!(page, "<details{open}><summary>{}</summary>", Text(&each.title(number)))?;
        run(page, each)?;
        page.push_str("</details>\n");
    }
    Ok(())
}

/// Plots the runs against the swept value if there is one that fits on an axis, and else against their numbers.
fn compare(page: &mut String, report: &Report) -> Result<()> {
    let mut runs = Vec::from_iter(&report.runs);
    if report.search.is_some() {
        runs.retain(|run| run.load.rate.is_some());
        runs.sort_by(|one, other| {
            one.load.rate.unwrap_or_default().total_cmp(&other.load.rate.unwrap_or_default())
        });
    }
    let swept = runs.iter().map(|run| {
        run.name.split_once('=').filter(|(_, value)| value.len() <= LONGEST_TICK && !value.contains('='))
    });
    let (x_title, ticks) = match swept.collect::<Option<Vec<_>>>().as_deref() {
        Some(swept @ [(name, _), ..]) => {
            (printable(name), swept.iter().map(|(_, value)| printable(value)).collect())
        }
        _ => ("run".to_owned(), Vec::from_iter((1..=runs.len()).map(|number| number.to_string()))),
    };
    let x_label = &|position| ticks.get(position as usize).cloned().unwrap_or_default();
    let figures = Vec::from_iter(runs.iter().map(|run| &run.figures));
    rates_and_latencies(page, &figures, &x_title, x_label)?;
    let computed = line("TFLOP/s", &figures, |all| all.tflop_per_second);
    let moved = line("GB/s", &figures, |all| all.gb_per_second);
    for line in
        [computed, moved].into_iter().filter(|line| line.points.iter().any(|(_, value)| value.is_some()))
    {
        figure(
            page,
            &Plot { title: line.name, x_title: &x_title, x_label, scale: Scale::Rate, lines: vec![line] },
        )?;
    }
    Ok(())
}

fn line(name: &'static str, rows: &[&Figures], value: impl Fn(&Figures) -> Option<f64>) -> Line {
    Line {
        name,
        points: rows
            .iter()
            .zip(0..)
            .map(|(figures, position)| (f64::from(position), value(figures)))
            .collect(),
    }
}

fn run(page: &mut String, run: &Run) -> Result<()> {
    paragraphs(page, "note", &run.notes)?;
    cards(page, &run.figures)?;
    page.push_str("<dl>");
    for (heading, line) in run.summary() {
        writeln!(page, "<dt>{heading}</dt><dd>{}</dd>", Text(&line))?;
    }
    page.push_str("</dl><div class=plots>");
    let seconds = Vec::from_iter(run.seconds.iter().map(|second| &second.figures));
    rates_and_latencies(page, &seconds, "second", &|second| format!("{second}"))?;
    let points =
        run.distribution.iter().map(|point| (-(1.0 - point.percent / 100.0).log10(), Some(point.latency_us)));
    let lines = vec![Line { name: "latency", points: points.collect() }];
    let x_label =
        &|nines: f64| format!("{:.*}%", (nines - 2.0).max(0.0) as usize, 100.0 - 10_f64.powf(2.0 - nines));
    figure(
        page,
        &Plot { title: "Latency by percentile", x_title: "percentile", x_label, scale: Scale::Time, lines },
    )?;
    if let Some(parts) = &run.split_us {
        split(page, parts)?;
    }
    page.push_str("</div>\n");
    table(page, &run.tokens_table())?;
    table(page, &run.mix_table())?;
    page.push_str("<details><summary>Each second</summary>");
    table(page, &run.seconds_table())?;
    page.push_str("</details>\n");
    Ok(())
}

fn paragraphs(page: &mut String, class: &str, texts: &[String]) -> fmt::Result {
    texts.iter().try_for_each(|text| writeln!(page, "<p class={class}>{}</p>", Text(text)))
}

fn cards(page: &mut String, figures: &Figures) -> fmt::Result {
    let cards = [
        ("requests/s", Some(number(figures.requests_per_second))),
        ("TFLOP/s", figures.tflop_per_second.map(number)),
        ("GB/s", figures.gb_per_second.map(number)),
        ("p50", figures.latency_us.map(|latency| time(latency.p50))),
        ("p99", figures.latency_us.map(|latency| time(latency.p99))),
        ("errors", Some(figures.errors.to_string())),
    ];
    page.push_str("<div class=cards>");
    for (name, value) in cards {
        if let Some(value) = value {
            write!(page, "<div><b>{value}</b>{name}</div>")?;
        }
    }
    writeln!(page, "</div>")
}

fn rates_and_latencies(
    page: &mut String,
    rows: &[&Figures],
    x_title: &str,
    x_label: &dyn Fn(f64) -> String,
) -> Result<()> {
    let lines = vec![line("succeeded", rows, |figures| Some(figures.requests_per_second))];
    figure(page, &Plot { title: "Requests a second", x_title, x_label, scale: Scale::Rate, lines })?;
    let latency = |name, part: fn(Latency) -> f64| line(name, rows, |figures| figures.latency_us.map(part));
    let lines =
        vec![latency("p50", |all| all.p50), latency("p99", |all| all.p99), latency("max", |all| all.max)];
    figure(page, &Plot { title: "Latency", x_title, x_label, scale: Scale::Time, lines })?;
    if rows.iter().any(|figures| figures.errors + figures.shed > 0) {
        let lines = vec![
            line("failed", rows, |figures| Some(figures.errors as f64)),
            line("shed", rows, |figures| Some(figures.shed as f64)),
        ];
        figure(page, &Plot { title: "Requests lost", x_title, x_label, scale: Scale::Rate, lines })?;
    }
    Ok(())
}

fn background(RGBColor(red, green, blue): RGBColor) -> String {
    format!("background: rgb({red} {green} {blue})")
}

fn key(page: &mut String, names: impl Iterator<Item = impl Display>) -> fmt::Result {
    names.zip(COLOURS).try_for_each(|(name, colour)| {
        write!(page, r#"<span class=key><i style="{}"></i>{name}</span>"#, background(colour))
    })
}

fn figure(page: &mut String, plot: &Plot) -> Result<()> {
    write!(page, "<figure><figcaption><b>{}</b>", plot.title)?;
    key(page, plot.lines.iter().map(|line| line.name).filter(|_| plot.lines.len() > 1))?;
    Ok(writeln!(page, "</figcaption>{}</figure>", plot.svg()?)?)
}

fn split(page: &mut String, split: &Split) -> fmt::Result {
    page.push_str("<figure><figcaption><b>Where the mean latency goes</b></figcaption><div class=bar>");
    for ((name, part), colour) in split.present_parts().into_iter().zip(COLOURS) {
        let percent = 100.0 * part / split.total().max(f64::MIN_POSITIVE);
        write!(page, r#"<div title="{name}" style="width: {percent:.2}%; {}"></div>"#, background(colour))?;
    }
    page.push_str("</div>");
    key(page, split.present_parts().into_iter().map(|(name, part)| format!("{name} {}", time(part))))?;
    writeln!(
        page,
        "<p class=small>Held, the time from due to sent, and device are measured. Network and transfer are \
         estimated from requests sent one at a time before the run. Queue is the rest.</p></figure>"
    )
}

fn table(page: &mut String, Table { headings, rows }: &Table) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    page.push_str("<div class=table><table><tr>");
    headings.iter().try_for_each(|head| write!(page, "<th>{head}</th>"))?;
    for row in rows {
        page.push_str("</tr>\n<tr>");
        row.iter().try_for_each(|cell| write!(page, "<td>{}</td>", Text(cell)))?;
    }
    writeln!(page, "</tr></table></div>")
}
