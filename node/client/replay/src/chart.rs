//! Renders time series and bar charts as static SVG.

use maud::{Html, html};

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 220.0;
/// The edges of the plot area, excluding the labels.
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 12.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 26.0;

/// A value axis from zero to `max`, with ticks at round values.
struct ChartAxis {
    max: f64,
    step: f64,
}

impl ChartAxis {
    fn from_max(max: f64) -> Self {
        let max = if max > 0.0 { max } else { 1.0 };
        let magnitude = 10f64.powf((max / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * magnitude * 5.001 >= max);
        Self { max, step: step.unwrap_or(10.0) * magnitude }
    }

    fn from_values(values: impl Iterator<Item = f64>) -> Self {
        let Self { max, step } = Self::from_max(values.fold(0.0, f64::max));
        Self { max: (max / step - 0.001).ceil() * step, step }
    }

    fn iter_ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let ticks = (0..=(self.max / self.step + 0.001) as u32).map(|n| f64::from(n) * self.step);
        ticks.map(move |tick| (tick, format!("{tick:.decimals$}")))
    }

    fn to_y_coordinate(&self, value: f64) -> f64 {
        (BOTTOM - (BOTTOM - TOP) * value / self.max).round()
    }
}

fn render_frame(title: &str, axis: &ChartAxis, plot: Html) -> Html {
    html! {
        figure {
            figcaption { (title) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(title) {
                @for (tick, label) in axis.iter_ticks() {
                    line x1=(LEFT) x2=(RIGHT) y1=(axis.to_y_coordinate(tick)) y2=(axis.to_y_coordinate(tick)) {}
                    text x=(LEFT - 6.0) y=(axis.to_y_coordinate(tick) + 4.0) text-anchor="end" { (label) }
                }
                (plot)
            }
        }
    }
}

/// Renders a step chart of `values`, which are evenly spaced over `seconds`.
pub fn render_time_series(title: &str, values: &[f64], seconds: f64) -> Html {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (unit, unit_name) =
        units.into_iter().find(|unit| seconds >= 3.0 * unit.0).unwrap_or((1.0, "s"));
    let (axis, time_axis) =
        (ChartAxis::from_values(values.iter().copied()), ChartAxis::from_max(seconds / unit));
    let x = |fraction: f64| LEFT + (RIGHT - LEFT) * fraction;
    let format_step = |(index, value): (usize, &f64)| {
        format!(
            "V{}H{:.1}",
            axis.to_y_coordinate(*value),
            x((index + 1) as f64 / values.len() as f64)
        )
    };
    let steps: String = values.iter().enumerate().map(format_step).collect();
    let plot = html! {
        path d={ "M" (LEFT) " " (BOTTOM) (steps) "V" (BOTTOM) "Z" } {}
        @for (tick, label) in time_axis.iter_ticks() {
            text x=(x(tick / time_axis.max).min(RIGHT - 8.0)) y=(HEIGHT - 8.0) text-anchor="middle" { (label) " " (unit_name) }
        }
    };
    render_frame(title, &axis, plot)
}

pub fn render_bar_chart(title: &str, bars: &[(&str, f64)]) -> Html {
    let (axis, bar_spacing) =
        (ChartAxis::from_values(bars.iter().map(|bar| bar.1)), (RIGHT - LEFT) / bars.len() as f64);
    let middle = |index: usize| LEFT + bar_spacing * (index as f64 + 0.5);
    let (width, max_characters) = ((0.7 * bar_spacing).min(60.0), (bar_spacing / 6.5) as usize);
    let plot = html! {
        @for (index, (label, value)) in bars.iter().enumerate() {
            rect x=(middle(index) - width / 2.0) y=(axis.to_y_coordinate(*value)) width=(width) height=(BOTTOM - axis.to_y_coordinate(*value)) {
                title { (label) ": " (format!("{value:.2}")) }
            }
            text x=(middle(index)) y=(HEIGHT - 8.0) text-anchor="middle" {
                (label.chars().take(max_characters).collect::<String>())
            }
        }
    };
    render_frame(title, &axis, plot)
}
