//! Limits on running jobs other than node capacity: policy limits and licences.

use std::collections::BTreeMap;

use hansa_model::policy::{GlobPattern, Policy, ResourceKind, RunLimit, parse_amount};
use hansa_model::{EquivalenceClass, GroupName, QueueName, Text, TimestampMs};

use crate::node::Partition;
use crate::node_table::NodeTable;
use crate::profile::ProfileUpdate;
use crate::reason::format_amount;
use crate::{AllocationId, PendingReason};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum LimitKind {
    /// A `[[limits]]` entry's index, and the scope that shares one counter.
    Rule(usize, Text),
    Licence,
}

/// The amount that one job counts toward one limit.
#[derive(Clone, Debug)]
pub struct LimitCharge {
    key: (LimitKind, Text),
    amount: u64,
    max_amount: u64,
}

impl LimitCharge {
    /// Returns the pending reason for exceeding a limit of `max_amount`.
    fn to_pending_reason(&self, max_amount: u64) -> PendingReason {
        let ((limit, resource), exceeds_limit_alone) = (self.key.clone(), self.amount > max_amount);
        let scope = match limit {
            LimitKind::Licence if !exceeds_limit_alone => return PendingReason::Licence(resource),
            LimitKind::Licence => "the site".into(),
            LimitKind::Rule(_, scope) => scope,
        };
        let max_amount = format_amount(&resource, max_amount);
        if exceeds_limit_alone {
            PendingReason::OverLimit { scope, resource, max_amount }
        } else {
            PendingReason::Limit { scope, resource, max_amount }
        }
    }
}

/// Returns the limit charges of a job of `class`. `user` is the owner's name as matched by
/// patterns, and `groups` are the owner's local groups.
pub fn compute_limit_charges(
    node_table: &NodeTable,
    class: &EquivalenceClass,
    partition: Partition,
    user: &str,
    groups: &[GroupName],
) -> Vec<LimitCharge> {
    let (policy, mut limit_charges) = (&node_table.policy, Vec::new());
    let mut add_charge = |limit, resource: &Text, max_amount| {
        let amount = node_table.catalog.compute_total_amount(&class.request, resource);
        if amount > 0 {
            limit_charges.push(LimitCharge { key: (limit, resource.clone()), amount, max_amount });
        }
    };
    for (index, rule) in policy.limits.iter().enumerate().filter(|_| partition == Partition::Main) {
        // A rule with a group pattern counts the job once for each matching group.
        let groups = groups.iter().filter(|_| rule.group.is_some()).map(Some);
        for group in groups.chain(rule.group.is_none().then_some(None)) {
            let Some(scope) = get_limit_scope(rule, class, user, group) else { continue };
            for (name, max_amount) in iter_rule_limits(rule) {
                add_charge(LimitKind::Rule(index, scope.clone()), name, max_amount);
            }
        }
    }
    for (name, max_amount) in iter_licence_limits(policy) {
        add_charge(LimitKind::Licence, name, max_amount);
    }
    limit_charges
}

/// Checks that no single entry of `limit_charges` exceeds its `max_amount`, independently of the
/// site's nodes.
pub fn check_static_limits(limit_charges: &[LimitCharge]) -> Result<(), PendingReason> {
    limit_charges
        .iter()
        .find(|charge| charge.amount > charge.max_amount)
        .map_or(Ok(()), |charge| Err(charge.to_pending_reason(charge.max_amount)))
}

/// Returns the scope, resource and maximum of each limit that applies to every job in `queue`,
/// regardless of owner.
pub fn get_queue_limits(
    policy: &Policy,
    queue: &QueueName,
    partition: Partition,
) -> Vec<(Text, Text, u64)> {
    let applies_to_all_jobs = |rule: &&RunLimit| {
        rule.queue.as_ref().is_none_or(|pattern| pattern.matches_name(queue.as_str()))
            && rule.user.as_ref().is_none_or(|pattern| pattern.0 == "*")
            && (&rule.group, &rule.project, partition) == (&None, &None, Partition::Main)
    };
    let rules = policy.limits.iter().filter(applies_to_all_jobs).flat_map(|rule| {
        let scope = if rule.user.is_some() { "each user" } else { "its queue" };
        iter_rule_limits(rule).map(move |limit| (scope, limit))
    });
    let limits = rules.chain(iter_licence_limits(policy).map(|limit| ("the site", limit)));
    limits.map(|(scope, (name, max_amount))| (scope.into(), name.clone(), max_amount)).collect()
}

fn iter_rule_limits(rule: &RunLimit) -> impl Iterator<Item = (&Text, u64)> {
    rule.max.iter().filter_map(|(name, max_amount)| Some((name, parse_amount(&max_amount.0)?)))
}

pub fn iter_licence_limits(policy: &Policy) -> impl Iterator<Item = (&Text, u64)> {
    let licences =
        policy.resources.iter().filter(|(_, resource)| resource.kind == ResourceKind::Licence);
    licences.map(|(name, licence)| (name, licence.total.unwrap_or(u64::MAX)))
}

/// Returns the scope under which `rule` counts the job, or `None` if the rule does not match it.
fn get_limit_scope(
    rule: &RunLimit,
    class: &EquivalenceClass,
    user: &str,
    group: Option<&GroupName>,
) -> Option<Text> {
    let fields: [(&str, &Option<GlobPattern>, Option<&str>); 4] = [
        ("user", &rule.user, Some(user)),
        ("group", &rule.group, group.map(|group| group.as_str())),
        ("project", &rule.project, class.project.as_ref().map(|project| project.as_str())),
        ("queue", &rule.queue, Some(class.queue.as_str())),
    ];
    let mut parts = Vec::new();
    for (field, pattern, value) in fields {
        if let Some(pattern) = pattern {
            parts.push(format!("{field} {}", value.filter(|value| pattern.matches_name(value))?));
        }
    }
    Some(if parts.is_empty() { "the site".into() } else { parts.join(" in ").into() })
}

#[derive(Debug, Default)]
pub struct LimitCounters {
    used: BTreeMap<(LimitKind, Text), u64>,
    /// Number of free licences in each probe's latest output.
    pub probed_free_counts: BTreeMap<Text, u64>,
    /// Licences of running jobs: the count, and the time from which the probe's output includes
    /// them.
    pending_checkouts: BTreeMap<(Text, AllocationId), (u64, TimestampMs)>,
}

impl LimitCounters {
    pub fn clear_allocations(&mut self) {
        self.used.clear();
        self.pending_checkouts.clear();
    }

    pub fn update_counters(
        &mut self,
        update: ProfileUpdate,
        policy: &Policy,
        allocation: AllocationId,
        start: TimestampMs,
        limit_charges: &[LimitCharge],
    ) {
        for LimitCharge { key, amount, .. } in limit_charges {
            let used = self.used.entry(key.clone()).or_default();
            update.apply_amount(used, *amount);
            if *used == 0 {
                self.used.remove(key);
            }
            let licence = policy.resources.get(&key.1).filter(|_| key.0 == LimitKind::Licence);
            if let Some(licence) = licence.filter(|licence| !licence.probe.is_empty()) {
                let visible_at = start + licence.margin + licence.probe_every;
                match update {
                    ProfileUpdate::Add => self
                        .pending_checkouts
                        .insert((key.1.clone(), allocation), (*amount, visible_at)),
                    ProfileUpdate::Remove => {
                        self.pending_checkouts.remove(&(key.1.clone(), allocation))
                    }
                };
            }
        }
    }

    /// Returns the next time at which a pending checkout stops being subtracted from the probe's
    /// count.
    pub fn get_next_change_time(&self, now: TimestampMs) -> Option<TimestampMs> {
        self.pending_checkouts
            .values()
            .map(|entry| entry.1)
            .filter(|visible_at| *visible_at > now)
            .min()
    }

    pub fn check_limits(
        &self,
        node_table: &NodeTable,
        now: TimestampMs,
        limit_charges: &[LimitCharge],
    ) -> Result<(), PendingReason> {
        for limit_charge @ LimitCharge { key, amount, max_amount } in limit_charges {
            let (limit, resource) = key;
            let used = self.used.get(key).copied().unwrap_or(0);
            if used.saturating_add(*amount) > *max_amount {
                return Err(limit_charge.to_pending_reason(*max_amount));
            } else if *limit == LimitKind::Licence {
                self.check_probed_licences(&node_table.policy, now, resource, *amount)?;
            }
        }
        Ok(())
    }

    fn check_probed_licences(
        &self,
        policy: &Policy,
        now: TimestampMs,
        name: &Text,
        amount: u64,
    ) -> Result<(), PendingReason> {
        if policy.resources.get(name).is_none_or(|licence| licence.probe.is_empty()) {
            return Ok(());
        }
        let free_count = self
            .probed_free_counts
            .get(name)
            .ok_or_else(|| PendingReason::LicenceUnknown(name.clone()))?;
        let pending_checkouts =
            self.pending_checkouts.iter().filter(|(key, entry)| key.0 == *name && entry.1 > now);
        let required =
            pending_checkouts.fold(amount, |sum, (_, entry)| sum.saturating_add(entry.0));
        if required <= *free_count { Ok(()) } else { Err(PendingReason::Licence(name.clone())) }
    }
}
