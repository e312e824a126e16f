//! `--plot`: time and bandwidth against message size, on logarithmic axes, as SVG.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::figures::Speed;
use super::table::MEBIBYTE;

const FONT: &str = "sans-serif";
const PANEL: (u32, u32) = (600, 460);
const MOST_SIZE_LABELS: usize = 9;

/// The results so far, and where they will be drawn.
pub struct Plot {
    path: PathBuf,
    series: Vec<(String, Vec<(usize, Speed)>)>,
}

impl Plot {
    /// Makes sure now, before any test runs, that `path` can be written. It is not changed.
    pub fn new(path: &Path) -> Result<Self> {
        let existed = path.symlink_metadata().is_ok();
        let opened = OpenOptions::new().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write the plot to {}", path.display()))?;
        if !existed {
            fs::remove_file(path)?;
        }
        Ok(Self { path: path.into(), series: Vec::new() })
    }

    pub fn add(&mut self, series: &str, size: usize, speed: Speed) {
        let index = self.series.iter().position(|(name, _)| name == series).unwrap_or_else(|| {
            self.series.push((series.into(), Vec::new()));
            self.series.len() - 1
        });
        let points = &mut self.series[index].1;
        points.insert(points.partition_point(|&(other, _)| other <= size), (size, speed));
    }

    pub fn save(&self) -> Result<()> {
        let mut svg = String::new();
        self.draw(&mut svg).context("cannot draw the plot")?;
        fs::write(&self.path, svg)
            .with_context(|| format!("cannot write the plot to {}", self.path.display()))
    }

    fn draw(&self, svg: &mut String) -> Result<()> {
        let page = SVGBackend::with_string(svg, (2 * PANEL.0, PANEL.1)).into_drawing_area();
        page.fill(&WHITE)?;
        let (left, right) = page.split_horizontally(PANEL.0);
        self.panel(&left, "time per message (µs)", |speed| speed.nanos_per_message / 1e3)?;
        self.panel(&right, "bandwidth (MiB/s)", |speed| speed.bytes_per_second / MEBIBYTE)?;
        Ok(page.present()?)
    }

    fn panel(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
        title: &str,
        value: fn(&Speed) -> f64,
    ) -> Result<()> {
        // A logarithmic axis has no place for a zero.
        let curve = |points: &[(usize, Speed)]| -> Vec<(f64, f64)> {
            let points = points.iter().map(|(size, speed)| (position(*size), value(speed)));
            points.filter(|&(_, value)| value > 0.0).collect()
        };
        let all: Vec<_> = self.series.iter().flat_map(|(_, points)| curve(points)).collect();
        let across = span(all.iter().map(|point| point.0));
        let up = span(all.iter().map(|point| point.1.log10()));
        let mut chart = ChartBuilder::on(area)
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(70)
            .build_cartesian_2d(across, (10f64.powf(up.start)..10f64.powf(up.end)).log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style((FONT, 15))
            .x_desc("message size")
            .x_labels(MOST_SIZE_LABELS)
            .x_label_formatter(&|&position| size_label(position))
            .y_desc(title)
            .y_label_formatter(&|&value| (value as f32).to_string())
            .draw()?;
        for (index, (name, points)) in self.series.iter().enumerate() {
            let style = Palette99::pick(index).filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(curve(points), style).point_size(3))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8))
            .draw()?)
    }
}

/// A size's place on the axis: its logarithm, with empty messages one step before one byte.
fn position(size: usize) -> f64 {
    if size == 0 { -1.0 } else { (size as f64).log2() }
}

fn size_label(position: f64) -> String {
    if position.fract() != 0.0 {
        return String::new();
    }
    if position < 0.0 {
        return "0 B".into();
    }
    let power = position as usize;
    format!("{} {}", 1 << (power % 10), ["B", "KiB", "MiB", "GiB", "TiB"][power / 10])
}

/// Whole numbers on both sides of all `values`, at least one apart.
fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    let start = values.clone().reduce(f64::min).unwrap_or(0.0).floor();
    start..values.fold(start + 1.0, f64::max).ceil()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(name: &str, sizes: &[usize]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("plot.svg");
        let mut plot = Plot::new(&path).unwrap();
        assert!(!path.exists());
        for &size in sizes {
            let bytes_per_second = size as f64 * 1e7;
            let speed =
                Speed { nanos_per_message: 100.0, messages_per_second: 1e7, bytes_per_second };
            plot.add(name, size, speed);
        }
        plot.save().unwrap();
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn a_name_stays_text() {
        let svg = drawn("<b>&", &[8, 1 << 20]);
        assert!(svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>"));
    }

    #[test]
    fn a_lone_empty_or_huge_size_is_drawn_and_labelled() {
        for (size, label) in [(0, "0 B"), (1024, "1 KiB"), (1 << 40, "1 TiB")] {
            let svg = drawn("tag_lat", &[size]);
            assert!(svg.contains(label) && svg.contains("<circle"), "{size}");
        }
    }

    #[test]
    fn a_path_that_cannot_be_written_is_refused_at_once() {
        let folder = tempfile::tempdir().unwrap();
        assert!(Plot::new(&folder.path().join("missing/plot.svg")).is_err());
    }
}
