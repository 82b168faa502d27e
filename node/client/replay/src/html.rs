//! Renders a report as one self-contained HTML page.

use maud::{DOCTYPE, Html, html};

use crate::report::WAIT_BUCKETS;
use crate::{Metrics, ReplayReport, chart};

impl ReplayReport {
    pub fn to_html(&self) -> String {
        let percent = |fractions: &[f64]| {
            fractions.iter().map(|fraction| 100.0 * fraction).collect::<Vec<_>>()
        };
        let waits: Vec<_> =
            WAIT_BUCKETS.iter().map(|bucket| bucket.1).zip(percent(&self.waits)).collect();
        let by_site = |get_metric: fn(&Metrics) -> f64| -> Vec<_> {
            self.sites.iter().map(|site| (site.name.as_str(), get_metric(&site.metrics))).collect()
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "Hansa replay" }
                    style { (Html::from_already_escaped_const(include_str!("report.css"))) }
                }
                body {
                    h1 { "Hansa replay" }
                    p { (self.describe_configuration()) ". Waits are in hours, minutes and seconds." }
                    div.wide { table {
                        thead { tr { th { "site" } @for heading in Metrics::HEADINGS { th { (heading) } } } }
                        tbody { @for (name, metrics) in self.iter_rows() {
                            tr { th { (name) } @for cell in metrics.format_cells() { td { (cell) } } }
                        } }
                    } }
                    div.charts {
                        (chart::render_time_series("CPUs in use, %", &percent(&self.timeline.0), self.span_s))
                        (chart::render_time_series("Jobs waiting", &self.timeline.1, self.span_s))
                        (chart::render_bar_chart("Jobs by their wait, %", &waits))
                        @if self.sites.len() > 1 {
                            (chart::render_bar_chart("Mean wait of each site's jobs, minutes", &by_site(|metrics| metrics.mean_wait_s / 60.0)))
                            (chart::render_bar_chart("Utilisation of each site, %", &by_site(|metrics| 100.0 * metrics.utilisation)))
                        }
                    }
                    @if self.iter_remarks().next().is_some() {
                        h2 { "Assumed or left out" }
                        ul { @for remark in self.iter_remarks() { li { (remark) } } }
                    }
                }
            }
        };
        page.into_string()
    }
}
