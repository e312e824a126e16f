//! The statistics of the rounds, as a Markdown table.

use crate::rows::Row;

/// One round of one row, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub ours: f64,
    pub ucx: f64,
    pub bare: Option<f64>,
    /// The distance between the cores before, between and after the two tools' runs.
    pub distances: [f64; 3],
}

impl Sample {
    fn speed_up(&self) -> f64 {
        self.ucx / self.ours
    }
}

pub const HEADER: &str = "\
| Test | rucx, ns | UCX, ns | Bare, ns | Speed-up (quartiles) | Near (rounds) | Far (rounds) | Target | Met |
|---|--:|--:|--:|--:|--:|--:|--:|---|";

/// The table's line for `row`. A round in which the cores moved counts as neither near nor far.
pub fn line(row: &Row, samples: &[Sample], far_above: f64) -> String {
    let ratios = Sorted::new(samples.iter().map(Sample::speed_up));
    let Some([low, median, high]) = ratios.quartiles() else {
        return format!("| {} | | | | failed | | | {} | no |", row.name(), row.target);
    };
    let time =
        |field: fn(&Sample) -> Option<f64>| match Sorted::new(samples.iter().filter_map(field))
            .quartiles()
        {
            Some([_, nanos, _]) => format!("{nanos:.*}", usize::from(nanos < 100.0)),
            None => String::new(),
        };
    let placed = |far: bool| {
        let stayed = |sample: &&Sample| sample.distances.iter().all(|&d| (d > far_above) == far);
        let ratios = Sorted::new(samples.iter().filter(stayed).map(Sample::speed_up));
        ratios
            .quartiles()
            .map_or(String::new(), |[_, mid, _]| format!("{mid:.2} ({})", ratios.0.len()))
    };
    let cells = [
        row.name(),
        time(|sample| Some(sample.ours)),
        time(|sample| Some(sample.ucx)),
        time(|sample| sample.bare),
        format!("{median:.2} ({low:.2} to {high:.2})"),
        placed(false),
        placed(true),
        row.target.to_string(),
        if median >= row.target { "yes" } else { "no" }.into(),
    ];
    format!("| {} |", cells.join(" | "))
}

/// A sentence on the distances that were seen.
pub fn distances<'a>(samples: impl Iterator<Item = &'a Sample> + Clone, far_above: f64) -> String {
    let group = |name, far: bool| {
        let all = samples.clone().flat_map(|sample| sample.distances);
        match Sorted::new(all.filter(|&nanos| (nanos > far_above) == far)).quartiles() {
            Some([_, median, _]) => format!("{median:.0} ns when {name}"),
            None => format!("never {name}"),
        }
    };
    format!("A cache line between the cores: {}, {}.", group("near", false), group("far", true))
}

struct Sorted(Vec<f64>);

impl Sorted {
    fn new(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// The lower quartile, the median and the upper quartile, interpolated between neighbours.
    fn quartiles(&self) -> Option<[f64; 3]> {
        let last = self.0.len().checked_sub(1)?;
        Some([0.25, 0.5, 0.75].map(|share| {
            let place = share * last as f64;
            let (below, above) = (self.0[place.floor() as usize], self.0[place.ceil() as usize]);
            below + (above - below) * place.fract()
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rows::Path;

    const ROW: Row = Row { path: Path::Shm, test: "tag_bw", size: 8, bare: None, target: 2.0 };

    #[test]
    fn quartiles_interpolate() {
        let quartiles = Sorted::new([4.0, 1.0, 3.0, 2.0].into_iter()).quartiles();
        assert_eq!(quartiles, Some([1.75, 2.5, 3.25]));
    }

    #[test]
    fn ratios_are_taken_within_rounds_and_split_by_distance() {
        let sample = |ours, ucx, distances| Sample { ours, ucx, bare: None, distances };
        let samples = [
            sample(10.0, 30.0, [70.0; 3]),
            sample(200.0, 200.0, [250.0; 3]),
            sample(20.0, 100.0, [70.0, 250.0, 70.0]),
        ];
        assert_eq!(
            line(&ROW, &samples, 150.0),
            "| shm tag_bw 8 B | 20.0 | 100 |  | 3.00 (2.00 to 4.00) | 3.00 (1) | 1.00 (1) | 2 | yes |"
        );
    }

    #[test]
    fn a_row_that_never_ran_fills_every_column_and_misses_its_target() {
        let text = line(&ROW, &[], 150.0);
        assert_eq!(text.matches('|').count(), HEADER.matches('|').count() / 2);
        assert!(text.contains("failed") && text.ends_with("| no |"));
    }
}
