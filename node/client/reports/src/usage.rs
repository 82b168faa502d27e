//! Aggregates usage by user, project, queue or site, and computes the balance between sites.

use std::collections::BTreeMap;

use hansa_api::{TimeRange, UsageRow};
use hansa_client::{Client, ClientError};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Grouping)]
pub enum UsageGrouping {
    User,
    Project,
    Queue,
    /// The site that ran the jobs.
    Site,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Usage)]
pub struct UsageSummary {
    /// The user, project, queue or site. Empty for jobs with no project.
    pub name: String,
    pub attempts: u64,
    /// Requested CPUs and GPUs, multiplied by the walltime used.
    pub cpu_hours: f64,
    pub gpu_hours: f64,
    /// CPU time that the processes actually consumed.
    pub busy_hours: f64,
}

/// CPU hours exchanged between the responding site and another site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Balance)]
pub struct SiteBalance {
    pub site: String,
    /// CPU hours of that site's jobs on local nodes.
    pub lent_cpu_hours: f64,
    /// CPU hours of local jobs on that site's nodes.
    pub borrowed_cpu_hours: f64,
    /// `lent_cpu_hours` minus `borrowed_cpu_hours`.
    pub balance_cpu_hours: f64,
}

/// Sums `rows` by `grouping`, sorted by descending CPU hours.
pub fn aggregate_usage(rows: &[UsageRow], grouping: UsageGrouping) -> Vec<UsageSummary> {
    let mut sums: BTreeMap<&str, UsageSummary> = BTreeMap::new();
    for row in rows {
        let name = match grouping {
            UsageGrouping::User => &row.key.owner,
            UsageGrouping::Project => row.key.project.as_deref().unwrap_or_default(),
            UsageGrouping::Queue => &row.key.queue,
            UsageGrouping::Site => &row.key.exec_site,
        };
        let sum = sums
            .entry(name)
            .or_insert_with(|| UsageSummary { name: name.into(), ..UsageSummary::default() });
        sum.attempts += row.attempt_count;
        sum.cpu_hours += row.cpu_hours;
        sum.gpu_hours += row.gpu_hours;
        sum.busy_hours += row.used_cpu_hours;
    }
    let mut sums: Vec<UsageSummary> = sums.into_values().collect();
    sums.sort_by(|left, right| right.cpu_hours.total_cmp(&left.cpu_hours));
    sums
}

pub fn get_site_balances(
    client: &mut Client,
    time_range: TimeRange,
) -> Result<Vec<SiteBalance>, ClientError> {
    Ok(compute_balances(&client.get_usage(time_range)?, client.get_server_info()?.site.as_str()))
}

fn compute_balances(rows: &[UsageRow], local_site: &str) -> Vec<SiteBalance> {
    let mut sums: BTreeMap<&str, SiteBalance> = BTreeMap::new();
    for UsageRow { key, cpu_hours, .. } in
        rows.iter().filter(|row| row.key.origin != row.key.exec_site)
    {
        let is_inbound = key.exec_site == local_site;
        let site = if is_inbound { &key.origin } else { &key.exec_site };
        let sum = sums
            .entry(site)
            .or_insert_with(|| SiteBalance { site: site.clone(), ..SiteBalance::default() });
        *if is_inbound { &mut sum.lent_cpu_hours } else { &mut sum.borrowed_cpu_hours } +=
            cpu_hours;
        sum.balance_cpu_hours = sum.lent_cpu_hours - sum.borrowed_cpu_hours;
    }
    sums.into_values().collect()
}

/// Formats `rows` as CSV, with a header even if `rows` is empty. No escaping of spreadsheet
/// formulas is needed, since no valid name starts like one.
pub fn format_csv<T: Serialize + Default>(rows: &[T]) -> Result<String, csv::Error> {
    let (mut writer, placeholder_rows) = (csv::Writer::from_writer(Vec::new()), [T::default()]);
    let records = if rows.is_empty() { &placeholder_rows } else { rows };
    for row in records {
        writer.serialize(row)?;
    }
    writer.flush()?;
    let text = String::from_utf8_lossy(writer.get_ref());
    Ok(text.split_inclusive('\n').take(if rows.is_empty() { 1 } else { usize::MAX }).collect())
}

#[cfg(test)]
mod tests {
    use hansa_api::UsageKey;

    use super::*;

    fn create_usage_row(owner: &str, exec_site: &str, cpu_hours: f64) -> UsageRow {
        let (origin, queue) = (owner.split_once('@').unwrap().1.into(), "grid".into());
        let key = UsageKey {
            owner: owner.into(),
            project: None,
            queue,
            origin,
            exec_site: exec_site.into(),
        };
        UsageRow { key, attempt_count: 1, cpu_hours, gpu_hours: 0.0, used_cpu_hours: 0.0 }
    }

    #[test]
    fn usage_and_balance_csv_contain_expected_sums() {
        let rows = [
            create_usage_row("ann@a", "a", 1.0),
            create_usage_row("ann@a", "b", 2.0),
            create_usage_row("bob@b", "a", 7.0),
        ];
        let expected_by_user = "name,attempts,cpu_hours,gpu_hours,busy_hours\nbob@b,1,7.0,0.0,0.0\nann@a,2,3.0,0.0,0.0\n";
        assert_eq!(
            format_csv(&aggregate_usage(&rows, UsageGrouping::User)).unwrap(),
            expected_by_user
        );
        let header = "site,lent_cpu_hours,borrowed_cpu_hours,balance_cpu_hours\n";
        assert_eq!(
            format_csv(&compute_balances(&rows, "a")).unwrap(),
            format!("{header}b,7.0,2.0,5.0\n")
        );
        assert_eq!(format_csv(&compute_balances(&[], "a")).unwrap(), header);
    }
}
