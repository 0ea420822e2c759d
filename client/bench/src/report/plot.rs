//! Line plots, as SVG.

use anyhow::Result;
use plotters::prelude::*;

use crate::units;

const SIZE: (u32, u32) = (520, 270);
/// People who are colour blind can tell these colours apart.
pub const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
];
const INK: RGBColor = RGBColor(70, 76, 84);
const GRID: RGBColor = RGBColor(228, 231, 235);
/// A line with more points than this gets no dots.
const MAX_DOTS: usize = 60;

pub struct Plot<'a> {
    pub title: &'static str,
    pub x_title: &'a str,
    /// This labels a tick of the x axis, and is called only with whole numbers.
    pub x_label: &'a dyn Fn(f64) -> String,
    pub scale: Scale,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub name: &'static str,
    /// A line breaks where a value is missing.
    pub points: Vec<(f64, Option<f64>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// The axis is linear, and starts at 0.
    Rate,
    /// The axis shows microseconds by powers of ten.
    Time,
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        if self == Self::Time { value.max(0.001).log10() } else { value }
    }

    fn label(self, place: f64) -> String {
        if self == Self::Rate {
            return if place > 0.0 && !(0.001..1e7).contains(&place) {
                format!("{:e}", place as f32)
            } else {
                format!("{}", place as f32)
            };
        }
        let time = units::time(10_f64.powf(place));
        time.replace(".00 ", " ").replace(".0 ", " ")
    }
}

impl Plot<'_> {
    pub fn svg(&self) -> Result<String> {
        let points = self.lines.iter().flat_map(|line| &line.points);
        let right = points.clone().map(|&(x, _)| x).fold(1.0, f64::max);
        let places = points.filter_map(|&(_, y)| Some(self.scale.place(y?)));
        let least = places.clone().reduce(f64::min).unwrap_or(0.0);
        let most = places.fold(0.0, f64::max);
        let (bottom, top, y_labels) = match self.scale {
            Scale::Rate => (0.0, if most > 0.0 { 1.1 * most } else { 1.0 }, 6),
            // With a label for each power of ten, and no more, they fall on whole numbers.
            Scale::Time => (least.floor(), most.floor() + 1.0, (most.floor() - least.floor()) as usize + 2),
        };

        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(12)
            .x_label_area_size(42)
            .y_label_area_size(66)
            .build_cartesian_2d(-0.04 * right..1.04 * right, bottom..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .axis_style(GRID)
            .label_style(("sans-serif", 15).into_font().color(&INK))
            .x_desc(self.x_title)
            .x_labels((right as usize + 1).min(11))
            .y_labels(y_labels)
            .x_label_formatter(&|&x| if x.fract() == 0.0 { (self.x_label)(x.abs()) } else { String::new() })
            .y_label_formatter(&|&y| self.scale.label(y))
            .draw()?;
        for (line, colour) in self.lines.iter().zip(COLOURS) {
            for stretch in line.points.split(|(_, y)| y.is_none()).filter(|stretch| !stretch.is_empty()) {
                let placed = stretch.iter().filter_map(|&(x, y)| Some((x, self.scale.place(y?))));
                let dot = if line.points.len() <= MAX_DOTS || stretch.len() == 1 { 3 } else { 0 };
                chart
                    .draw_series(LineSeries::new(placed, colour.filled().stroke_width(2)).point_size(dot))?;
            }
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}
