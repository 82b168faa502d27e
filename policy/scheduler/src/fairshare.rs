//! Fairshare accounting: combines decayed past usage, running jobs and usage reported by other
//! sites.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use hansa_model::policy::{AclSubject, FairshareConfig, ShareTreeNode};
use hansa_model::{
    DurationMs, EquivalenceClass, GroupName, SiteName, Text, TimestampMs, UserId, UserName,
};

use crate::DecayedUsage;
use crate::profile::ProfileUpdate;
use crate::usage::compute_decay_factor;

pub const ROOT_BRANCH: usize = 0;
/// One CPU-second, added to all usage so that zero usage has a finite logarithm.
const MIN_USAGE: f64 = 1000.0;

/// Usage accumulated by running jobs, in CPU-milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunningUsage {
    /// Total charge rate, in thousandths of a CPU.
    rate: i128,
    /// Sum over jobs of the charge rate multiplied by the accounting start time.
    offset: i128,
}

impl RunningUsage {
    pub fn new(rate: u64, from: TimestampMs) -> Self {
        Self { rate: rate.into(), offset: i128::from(rate) * i128::from(from.0) }
    }

    fn apply_update(&mut self, update: ProfileUpdate, other: Self) {
        let sign = if update == ProfileUpdate::Add { 1 } else { -1 };
        self.rate += sign * other.rate;
        self.offset += sign * other.offset;
    }

    fn get_usage(&self, now: TimestampMs) -> f64 {
        ((self.rate * i128::from(now.0) - self.offset) as f64 / 1000.0).max(0.0)
    }
}

/// Usage at other sites.
#[derive(Clone, Copy, Debug, Default)]
struct RemoteUsage {
    amount: f64,
    updated_at: TimestampMs,
}

impl RemoteUsage {
    fn add_usage(&mut self, amount: f64, time: TimestampMs, half_life: DurationMs) {
        let now = time.max(self.updated_at);
        let sum =
            self.get_usage(now, half_life) + amount * compute_decay_factor(time, now, half_life);
        *self = Self { amount: sum.max(0.0), updated_at: now };
    }

    fn get_usage(&self, now: TimestampMs, half_life: DurationMs) -> f64 {
        if self.amount == 0.0 {
            0.0
        } else {
            self.amount * compute_decay_factor(self.updated_at, now, half_life)
        }
    }
}

#[derive(Debug)]
pub struct ShareUser {
    pub id: UserId,
    pub running_jobs: u64,
    pub running_cpus: u64,
    /// Branch of the user's latest job, to which their remote usage is attributed.
    branch: usize,
    shares: f64,
    running_usage: RunningUsage,
    /// The user's usage excluding running jobs, as of the last [`ShareTree::refresh_user_usage`].
    past_usage: f64,
}

#[derive(Debug, Default)]
struct ShareBranch {
    path: Text,
    parent: usize,
    depth: i32,
    shares: f64,
    running_usage: RunningUsage,
    remote: RemoteUsage,
    past_usage: f64,
    /// Minimum usage per share among the child users and branches that have eligible jobs.
    min_usage_ratio: f64,
}

/// The latest usage that one site reported for one user, and the branch that it was added to.
#[derive(Clone, Copy, Debug)]
struct UsageReport {
    reported_at: TimestampMs,
    amount: u64,
    branch: usize,
}

#[derive(Debug)]
pub struct ShareTree {
    site: SiteName,
    config: FairshareConfig,
    pub users: Vec<ShareUser>,
    user_indexes: BTreeMap<UserId, usize>,
    /// The root followed by the policy's branches in path order, so a parent precedes its children.
    branches: Vec<ShareBranch>,
    reports: BTreeMap<(SiteName, UserId), UsageReport>,
    remote: BTreeMap<UserId, RemoteUsage>,
    /// The groups of each local user who has supplementary groups.
    user_groups: BTreeMap<UserName, Vec<GroupName>>,
}

/// The position of a job's owner in the [`ShareTree`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShareIndexes {
    pub user: usize,
    pub branch: usize,
}

impl ShareTree {
    pub fn new(site: SiteName, config: &FairshareConfig) -> Self {
        let (users, branches) = (Vec::new(), Vec::new());
        let (user_indexes, reports, remote, user_groups) = Default::default();
        let mut share_tree = Self {
            site,
            config: config.clone(),
            users,
            user_indexes,
            branches,
            reports,
            remote,
            user_groups,
        };
        share_tree.set_config(config);
        share_tree
    }

    /// Applies `config` and clears the usage of running jobs, which the caller must add again.
    pub fn set_config(&mut self, config: &FairshareConfig) {
        self.config = config.clone();
        self.branches = vec![ShareBranch::default()];
        for (path, branch) in &config.branches {
            let parent_path = path.rsplit_once('/').map_or("", |(parent_path, _)| parent_path);
            let parent = self
                .branches
                .iter()
                .position(|candidate| candidate.path == parent_path)
                .unwrap_or(ROOT_BRANCH);
            let (depth, shares) = (self.branches[parent].depth + 1, branch.shares.get().into());
            self.branches.push(ShareBranch {
                path: path.clone(),
                parent,
                depth,
                shares,
                ..ShareBranch::default()
            });
        }
        for user_index in 0..self.users.len() {
            let id = &self.users[user_index].id;
            let (shares, branch) = (self.get_user_shares(id), self.find_branch(id, None));
            let user = &mut self.users[user_index];
            (user.shares, user.branch, user.running_usage) =
                (shares, branch, RunningUsage::default());
            (user.running_jobs, user.running_cpus) = (0, 0);
        }
        self.remote.clear();
        for ((site, id), report) in std::mem::take(&mut self.reports) {
            self.set_remote_usage(&site, id, report.amount, report.reported_at);
        }
    }

    /// Returns `name` for a local user and `name@site` for a remote user.
    pub fn format_user_name(&self, id: &UserId) -> Text {
        if id.site == self.site { id.name.as_str().into() } else { id.to_string().into() }
    }

    fn get_user_shares(&self, id: &UserId) -> f64 {
        let find_shares = |name: &str| self.config.users.get(name);
        let shares =
            find_shares(&self.format_user_name(id)).or_else(|| find_shares(&id.to_string()));
        shares.map_or(1.0, |shares| shares.get().into())
    }

    pub fn get_user_groups(&self, user: &UserName) -> &[GroupName] {
        self.user_groups.get(user).map_or(&[], Vec::as_slice)
    }

    pub fn set_user_groups(&mut self, user: &UserName, groups: &[GroupName]) {
        self.user_groups.insert(user.clone(), groups.to_vec());
    }

    /// Lists the groups of user `id` and the group of `class`, each once. A remote user has none,
    /// since groups are site-local; project names are grid-wide.
    pub fn list_groups<'a>(
        &'a self,
        id: &UserId,
        class: Option<&'a EquivalenceClass>,
    ) -> Cow<'a, [GroupName]> {
        if id.site != self.site {
            return Cow::default();
        }
        let groups = self.get_user_groups(&id.name);
        match class.map_or(&[][..], |class| class.group.as_slice()) {
            job_group if groups.is_empty() => job_group.into(),
            job_group @ [group] if !groups.contains(group) => [job_group, groups].concat().into(),
            _ => groups.into(),
        }
    }

    pub fn build_acl_subject<'a>(&self, id: &'a UserId, groups: &'a [GroupName]) -> AclSubject<'a> {
        let account = (id.site == self.site).then_some(&id.name);
        AclSubject { account, id: Some(id), groups, principal: None }
    }

    /// Returns the deepest matching branch. At equal depth, a branch that matches only through a
    /// group other than the job's own has the lowest precedence.
    pub fn find_branch(&self, id: &UserId, class: Option<&EquivalenceClass>) -> usize {
        let (groups, project) =
            (self.list_groups(id, class), class.and_then(|class| class.project.as_ref()));
        let local_class = class.filter(|_| id.site == self.site);
        let job_group = local_class.map_or(&[][..], |class| class.group.as_slice());
        let is_match = |branch: &ShareTreeNode, groups: &[GroupName]| {
            branch.users.allows_subject(self.build_acl_subject(id, groups))
                || groups.iter().any(|group| branch.groups.contains(group))
                || project.is_some_and(|project| branch.projects.contains(project))
        };
        (1..)
            .zip(self.config.branches.values())
            .filter(|(_, branch)| is_match(branch, &groups))
            .min_by_key(|&(index, branch)| {
                (-self.branches[index].depth, !is_match(branch, job_group))
            })
            .map_or(ROOT_BRANCH, |(index, _)| index)
    }

    fn get_last_branch(&self, id: &UserId) -> usize {
        self.user_indexes
            .get(id)
            .map_or_else(|| self.find_branch(id, None), |&user_index| self.users[user_index].branch)
    }

    pub fn get_branch_path(&self, branch: usize) -> &Text {
        &self.branches[branch].path
    }

    /// Registers the owner of `class` if necessary, and returns the user index and branch index.
    pub fn register_owner(&mut self, class: &EquivalenceClass) -> ShareIndexes {
        let (id, branch) = (&class.owner, self.find_branch(&class.owner, Some(class)));
        let user_index = self.user_indexes.get(id).copied().unwrap_or_else(|| {
            self.user_indexes.insert(id.clone(), self.users.len());
            self.users.push(ShareUser {
                id: id.clone(),
                running_jobs: 0,
                running_cpus: 0,
                branch,
                shares: self.get_user_shares(id),
                running_usage: RunningUsage::default(),
                past_usage: 0.0,
            });
            self.users.len() - 1
        });
        self.users[user_index].branch = branch;
        ShareIndexes { user: user_index, branch }
    }

    /// Calls `visit` on `branch` and on each of its ancestors.
    fn visit_ancestors(&mut self, mut branch: usize, mut visit: impl FnMut(&mut ShareBranch)) {
        loop {
            visit(&mut self.branches[branch]);
            if branch == ROOT_BRANCH {
                return;
            }
            branch = self.branches[branch].parent;
        }
    }

    pub fn update_running_usage(
        &mut self,
        update: ProfileUpdate,
        ShareIndexes { user, branch }: ShareIndexes,
        cpus: u64,
        running_usage: RunningUsage,
    ) {
        let user = &mut self.users[user];
        update.apply_amount(&mut user.running_jobs, 1);
        update.apply_amount(&mut user.running_cpus, cpus);
        user.running_usage.apply_update(update, running_usage);
        self.visit_ancestors(branch, |branch| {
            branch.running_usage.apply_update(update, running_usage)
        });
    }

    pub fn set_remote_usage(
        &mut self,
        site: &SiteName,
        id: UserId,
        amount: u64,
        reported_at: TimestampMs,
    ) {
        let report = UsageReport { reported_at, amount, branch: self.get_last_branch(&id) };
        self.apply_remote_report(&id, report, 1.0);
        if let Some(old) = self.reports.insert((site.clone(), id.clone()), report) {
            self.apply_remote_report(&id, old, -1.0);
        }
    }

    fn apply_remote_report(&mut self, id: &UserId, report: UsageReport, sign: f64) {
        let half_life = self.config.half_life;
        let amount = sign * self.config.remote_weight * report.amount as f64;
        self.remote.entry(id.clone()).or_default().add_usage(amount, report.reported_at, half_life);
        self.visit_ancestors(report.branch, |branch| {
            branch.remote.add_usage(amount, report.reported_at, half_life)
        });
    }

    fn get_user_past_usage(
        &self,
        id: &UserId,
        decayed_usage: &DecayedUsage,
        now: TimestampMs,
    ) -> f64 {
        let remote =
            self.remote.get(id).map_or(0.0, |usage| usage.get_usage(now, self.config.half_life));
        decayed_usage.get_user_usage(id, now) + remote
    }

    fn get_branch_past_usage(
        &self,
        branch: &ShareBranch,
        decayed_usage: &DecayedUsage,
        now: TimestampMs,
    ) -> f64 {
        decayed_usage.get_branch_usage(&branch.path, now)
            + branch.remote.get_usage(now, self.config.half_life)
    }

    /// Resets the branches for a new cycle. The caller then calls [`Self::refresh_user_usage`] and
    /// [`Self::update_min_usage_ratio`] for users with pending jobs.
    pub fn begin_cycle(&mut self, decayed_usage: &DecayedUsage, now: TimestampMs) {
        for index in 0..self.branches.len() {
            self.branches[index].past_usage =
                self.get_branch_past_usage(&self.branches[index], decayed_usage, now);
            self.branches[index].min_usage_ratio = f64::INFINITY;
        }
    }

    pub fn refresh_user_usage(
        &mut self,
        user: usize,
        decayed_usage: &DecayedUsage,
        now: TimestampMs,
    ) {
        self.users[user].past_usage =
            self.get_user_past_usage(&self.users[user].id, decayed_usage, now);
    }

    pub fn update_min_usage_ratio(
        &mut self,
        ShareIndexes { user, branch }: ShareIndexes,
        now: TimestampMs,
    ) {
        let mut child_ratio = self.get_user_usage_ratio(user, now);
        self.visit_ancestors(branch, |branch| {
            branch.min_usage_ratio = branch.min_usage_ratio.min(child_ratio);
            child_ratio = branch.get_usage_ratio(now);
        });
    }

    pub fn get_user_usage(&self, user: usize, now: TimestampMs) -> f64 {
        self.users[user].past_usage + self.users[user].running_usage.get_usage(now)
    }

    pub fn get_usage_fraction(&self, user: usize, now: TimestampMs) -> f64 {
        self.get_user_usage(user, now) / self.branches[ROOT_BRANCH].get_usage(now)
    }

    fn get_user_usage_ratio(&self, user: usize, now: TimestampMs) -> f64 {
        (self.get_user_usage(user, now) + MIN_USAGE) / self.users[user].shares
    }

    /// Returns the logarithm of the factor by which the user's usage per share exceeds that of
    /// competing users. The top level dominates; each lower level is bounded and weighted by a
    /// further quarter, so it only orders siblings.
    pub fn compute_share_excess(
        &self,
        ShareIndexes { user, branch: mut branch_index }: ShareIndexes,
        now: TimestampMs,
    ) -> f64 {
        let (mut ratio, mut excess) = (self.get_user_usage_ratio(user, now), 0.0);
        loop {
            let branch = &self.branches[branch_index];
            let level_excess = (ratio / branch.min_usage_ratio).max(1.0).ln();
            if branch_index == ROOT_BRANCH {
                return excess + level_excess;
            }
            excess += level_excess / (1.0 + level_excess) * 0.25f64.powi(branch.depth);
            (ratio, branch_index) = (branch.get_usage_ratio(now), branch.parent);
        }
    }

    /// Returns the path of each branch and user, with its target share and actual usage in
    /// thousandths of the site.
    pub fn build_share_table(
        &self,
        decayed_usage: &DecayedUsage,
        now: TimestampMs,
    ) -> Vec<(String, u32, u32)> {
        let configured_users = self.config.users.keys().filter_map(|name| {
            let (name, site) = name.split_once('@').unwrap_or((name, self.site.as_str()));
            Some(UserId { name: name.parse().ok()?, site: site.parse().ok()? })
        });
        let known_users =
            decayed_usage.iter_users().chain(self.user_indexes.keys()).chain(self.remote.keys());
        let ids: BTreeSet<UserId> = known_users.cloned().chain(configured_users).collect();
        let branches = self.branches[1..].iter().map(|branch| {
            let used = self.get_branch_past_usage(branch, decayed_usage, now)
                + branch.running_usage.get_usage(now);
            (branch.path.to_string(), branch.parent, branch.shares, used)
        });
        let users = ids.iter().map(|id| {
            let (branch, name) = (self.get_last_branch(id), self.format_user_name(id));
            let running = self
                .user_indexes
                .get(id)
                .map_or(0.0, |&user_index| self.users[user_index].running_usage.get_usage(now));
            let path = if branch == ROOT_BRANCH {
                name.into()
            } else {
                format!("{}/{name}", self.get_branch_path(branch))
            };
            (
                path,
                branch,
                self.get_user_shares(id),
                self.get_user_past_usage(id, decayed_usage, now) + running,
            )
        });
        let rows: Vec<_> = branches.chain(users).collect();
        let mut child_shares = vec![0.0; self.branches.len()];
        for row in &rows {
            child_shares[row.1] += row.2;
        }
        let root = &self.branches[ROOT_BRANCH];
        let total = (self.get_branch_past_usage(root, decayed_usage, now)
            + root.running_usage.get_usage(now))
        .max(1.0);
        let to_thousandths = |fraction: f64| (fraction * 1000.0).round() as u32;
        // Row n is branch n + 1, so a parent's target share is computed before its children's.
        let (mut target_shares, mut table) = (vec![1.0], Vec::new());
        for (path, parent, shares, used) in rows {
            let target_share = target_shares[parent] * shares / child_shares[parent];
            target_shares.push(target_share);
            table.push((path, to_thousandths(target_share), to_thousandths(used / total)));
        }
        table.sort();
        table
    }
}

impl ShareBranch {
    fn get_usage(&self, now: TimestampMs) -> f64 {
        self.past_usage + self.running_usage.get_usage(now) + MIN_USAGE
    }

    fn get_usage_ratio(&self, now: TimestampMs) -> f64 {
        self.get_usage(now) / self.shares
    }
}
