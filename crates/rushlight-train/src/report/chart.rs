//! Curves over a run's steps, as SVG.

use std::collections::BTreeMap;

use super::html::escaped;

/// A longer curve is drawn as the means of this many runs of steps.
const MOST_POINTS: usize = 400;
/// A curve of more points has no dot on each.
const MOST_DOTS: usize = 25;
const SIZE: [f64; 2] = [460.0, 230.0];
/// The style has so many.
const COLOURS: usize = 8;
/// The left, right, top and bottom of the area inside the axes.
const FRAME: [f64; 4] = [58.0, 440.0, 12.0, 204.0];

pub(super) struct Curve {
    steps_per_point: usize,
    /// The sums of steps and of values, and their count.
    sums: BTreeMap<usize, [f64; 3]>,
}

impl Curve {
    pub fn new(steps: usize) -> Self {
        Self { steps_per_point: steps.div_ceil(MOST_POINTS).max(1), sums: BTreeMap::new() }
    }

    pub fn add(&mut self, step: usize, value: Option<f64>) {
        let Some(value) = value.filter(|value| value.is_finite()) else { return };
        let [steps, values, count] = self.sums.entry(step / self.steps_per_point).or_default();
        (*steps, *values, *count) = (*steps + step as f64, *values + value, *count + 1.0);
    }

    fn points(&self) -> impl Iterator<Item = [f64; 2]> {
        self.sums.values().map(|[steps, values, count]| [steps / count, values / count])
    }
}

/// A curve as it is drawn.
pub(super) struct Line<'a> {
    pub name: &'a str,
    pub colour: usize,
    pub curve: &'a Curve,
    /// The step whose point gets a ring.
    pub marked_step: Option<usize>,
}

pub(super) fn grid(charts: Vec<Option<String>>) -> String {
    format!(r#"<div class="charts">{}</div>"#, String::from_iter(charts.into_iter().flatten()))
}

/// A figure of the lines that have points, if any has.
pub(super) fn draw(title: &str, lines: &[Line<'_>], steps: usize) -> Option<String> {
    let values = || lines.iter().flat_map(|line| line.curve.points()).map(|[_, value]| value);
    let heights = ticks(values().reduce(f64::min)?, values().reduce(f64::max)?);
    let ([left, right, top, bottom], [width, height]) = (FRAME, SIZE);
    let (low, high) = (heights[0], heights[heights.len() - 1]);
    let x = |step: f64| left + (right - left) * step / steps as f64;
    let y = |value: f64| bottom - (bottom - top) * (value - low) / (high - low);

    let (mut legend, mut shapes) = (String::new(), String::new());
    for &value in &heights {
        let (y, label) = (y(value), number(value));
        shapes += &format!(r#"<path class="grid" d="M{left} {y:.1}H{right}"/>"#);
        shapes += &format!(r#"<text class="y" x="{}" y="{y:.1}">{label}</text>"#, left - 6.0);
    }
    let is_step = |step: &f64| step.fract() == 0.0 && *step <= steps as f64;
    for step in ticks(0.0, steps as f64).into_iter().filter(is_step) {
        shapes += &format!(r#"<text x="{:.1}" y="{}">{step}</text>"#, x(step), bottom + 18.0);
    }
    for Line { name, colour, curve, marked_step } in
        lines.iter().filter(|it| !it.curve.sums.is_empty())
    {
        let places = Vec::from_iter(curve.points().map(|[step, value]| (x(step), y(value))));
        let line = String::from_iter(places.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")));
        let class = format!("c{}", colour % COLOURS);
        shapes += &format!(r#"<polyline class="{class}" points="{line}"/>"#);
        if places.len() <= MOST_DOTS {
            for (x, y) in &places {
                shapes += &format!(r#"<circle class="{class}" cx="{x:.1}" cy="{y:.1}" r="3"/>"#);
            }
        }
        if let Some([step, value]) =
            curve.points().find(|[step, _]| Some(step.round() as usize) == *marked_step)
        {
            let (x, y) = (x(step), y(value));
            shapes +=
                &format!(r#"<circle class="{class} selected" cx="{x:.1}" cy="{y:.1}" r="7"/>"#);
        }
        legend += &format!(r#" <span class="{class}">{}</span>"#, escaped(name));
    }
    let title = escaped(title);
    Some(format!(
        r#"<figure><figcaption><b>{title}</b>{legend}</figcaption>
<svg role="img" aria-label="By step" viewBox="0 0 {width} {height}">{shapes}</svg></figure>"#
    ))
}

/// A few round numbers that enclose `low` and `high`.
fn ticks(low: f64, high: f64) -> Vec<f64> {
    let span = (high - low).max(high.abs() * 1e-3).max(1e-12);
    let unit = 10f64.powf((span / 5.0).log10().floor());
    let gap = [1.0, 2.0, 5.0].into_iter().find(|it| 5.0 * it * unit >= span).unwrap_or(10.0) * unit;
    let first = (low / gap).floor() as i64;
    (first..=((high / gap).ceil() as i64).max(first + 1)).map(|tick| tick as f64 * gap).collect()
}

/// With at most five significant digits.
pub(super) fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    let is_plain = rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs());
    if is_plain { rounded.to_string() } else { format!("{rounded:e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_is_small_and_finite_whatever_its_values() {
        for value in [0.0, 2.5, -1e-30, 3e38] {
            let mut curve = Curve::new(100_000);
            let draw = |curve: &Curve| {
                draw("Loss", &[Line { name: "", colour: 0, curve, marked_step: None }], 100_000)
            };
            assert!(draw(&curve).is_none());
            (1..=100_000).for_each(|step| curve.add(step, Some([value, f64::NAN][step % 2])));
            let chart = draw(&curve).unwrap();
            assert!(chart.len() < 8000 && !chart.contains("NaN") && !chart.contains("inf"));
        }
        assert_eq!(Vec::from_iter(ticks(0.31, 0.72).into_iter().map(number))[..2], ["0.3", "0.4"]);
    }
}
