//! Formats the results as Markdown tables.

use std::io::Write;
use std::time::Duration;

use tabwriter::TabWriter;

use crate::BenchArgs;
use crate::comparison::{Measurements, Metric};
use crate::schedulers::SchedulerUnderTest;
use crate::timing::to_milliseconds;

impl Metric {
    pub fn format_title(self, options: &BenchArgs) -> String {
        let BenchArgs { jobs, tasks, backlog, .. } = options;
        match self {
            Self::Submit => "one submit".into(),
            Self::SubmitRate => "submits, 8 at a time".into(),
            Self::Start => "submit to the script's first line".into(),
            Self::Jobs => format!("{jobs} separate jobs"),
            Self::Array => format!("an array of {tasks}"),
            Self::List => format!("list {backlog} waiting jobs"),
            Self::Status => "one job's status among them".into(),
            Self::Memory => "server memory with them".into(),
            Self::Restart => "restart to serving with them".into(),
        }
    }

    pub fn format_value(self, value: f64) -> String {
        let unit = match self {
            Self::Memory => " MiB",
            _ if self.is_rate() => "/s",
            _ => " ms",
        };
        format_quantity(value, unit)
    }

    fn is_rate(self) -> bool {
        matches!(self, Self::SubmitRate | Self::Jobs | Self::Array)
    }

    /// Returns the factor by which `hansa_value` is better than `competitor_value`.
    fn compute_speedup(self, hansa_value: f64, competitor_value: f64) -> f64 {
        if self.is_rate() { hansa_value / competitor_value } else { competitor_value / hansa_value }
    }
}

/// Formats the table of measurements, followed by the speedup of each Hansa configuration over each
/// other scheduler.
pub fn format_comparison(
    columns: &[(SchedulerUnderTest, Measurements)],
    options: &BenchArgs,
) -> String {
    let titles = columns.iter().map(|(scheduler, _)| scheduler.get_title());
    let mut tables = vec![format_metric_table("", titles, options, |metric| {
        columns
            .iter()
            .map(|(_, measurements)| {
                measurements.get(&metric).map(|value| metric.format_value(*value))
            })
            .collect()
    })];

    let (competitors, hansa_columns): (Vec<_>, Vec<_>) =
        columns.iter().partition(|(scheduler, _)| scheduler.is_third_party());
    for (scheduler, measurements) in hansa_columns.iter().filter(|_| !competitors.is_empty()) {
        let heading = format!("{}: times better than", scheduler.get_title());
        let titles =
            competitors.iter().map(|(competitor, _)| competitor.get_title()).chain(["the best"]);
        tables.push(format_metric_table(&heading, titles, options, |metric| {
            let compute_ratio = |competitor_measurements: &Measurements| {
                Some(metric.compute_speedup(
                    *measurements.get(&metric)?,
                    *competitor_measurements.get(&metric)?,
                ))
            };
            let mut ratios: Vec<_> = competitors
                .iter()
                .map(|(_, competitor_measurements)| compute_ratio(competitor_measurements))
                .collect();
            ratios.push(ratios.iter().flatten().copied().reduce(f64::min));
            ratios.into_iter().map(|ratio| ratio.map(|factor| format!("{factor:.2}x"))).collect()
        }));
    }
    tables.join("\n\n")
}

fn format_metric_table<'a>(
    heading: &'a str,
    titles: impl Iterator<Item = &'a str>,
    options: &BenchArgs,
    format_cells: impl Fn(Metric) -> Vec<Option<String>>,
) -> String {
    let header: Vec<_> = [heading].into_iter().chain(titles).map(String::from).collect();
    let mut rows = Vec::new();
    for &metric in &options.rows {
        let cells =
            format_cells(metric).into_iter().map(|cell| cell.unwrap_or_else(|| "failed".into()));
        rows.push([metric.format_title(options)].into_iter().chain(cells).collect());
    }
    format_markdown_table(&header, &rows)
}

/// Formats `header` and `rows` as a Markdown table. A row that is shorter than `header` is padded
/// with empty cells.
fn format_markdown_table(header: &[String], rows: &[Vec<String>]) -> String {
    let mut table = TabWriter::new(Vec::new()).padding(1);
    for row in [header, &[]].into_iter().chain(rows.iter().map(Vec::as_slice)) {
        let mut cells = row.to_vec();
        cells.resize(header.len(), String::new());
        writeln!(table, "| {}\t|", cells.join("\t| ")).expect("writing to a Vec succeeds");
    }
    let bytes = table.into_inner().expect("writing to a Vec succeeds");
    let mut lines: Vec<_> = String::from_utf8_lossy(&bytes).lines().map(String::from).collect();
    // The empty row becomes the delimiter row.
    lines[1] = lines[1].replace(' ', "-");
    lines.join("\n")
}

pub fn format_quantity(value: f64, unit: &str) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}{unit}")
}

pub fn format_duration(elapsed: Duration) -> String {
    match elapsed.as_secs() {
        0 => format_quantity(to_milliseconds(elapsed), " ms"),
        _ => format_quantity(elapsed.as_secs_f64(), " s"),
    }
}

pub fn format_rate(count: u32, elapsed: Duration) -> String {
    format_quantity(f64::from(count) / elapsed.as_secs_f64(), "/s")
}

/// A table that is printed on drop, so that a failure loses only the later results.
pub struct ResultTable {
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl ResultTable {
    pub fn new(heading: &str, columns: impl IntoIterator<Item = impl ToString>) -> Self {
        let columns = columns.into_iter().map(|column| column.to_string());
        Self { header: [heading.into()].into_iter().chain(columns).collect(), rows: Vec::new() }
    }

    /// Appends `cell` to the row labeled `title`, creating the row if necessary.
    pub fn add_cell(&mut self, title: &str, cell: String) {
        eprintln!("{title}: {cell}");
        match self.rows.iter_mut().find(|row| row[0] == title) {
            Some(row) => row.push(cell),
            None => self.rows.push(vec![title.into(), cell]),
        }
    }
}

impl Drop for ResultTable {
    fn drop(&mut self) {
        println!("{}\n", format_markdown_table(&self.header, &self.rows));
    }
}
