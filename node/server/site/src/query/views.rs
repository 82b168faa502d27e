//! Builds the server, node, queue and site views that commands display.

use std::collections::{BTreeMap, BTreeSet};

use hansa_api::{
    ConnectionView, NodeJobView, NodeState, NodeView, PeerState, PendingClassView, QueueView,
    ServerView, ShareView, SiteView,
};
use hansa_model::policy::QueueKind;
use hansa_model::vm::VmMode;
use hansa_model::{
    ByteSize, Caller, DurationMs, JobNumber, NodeName, QueueName, Role, SiteName, StartKind,
};
use hansa_protocol::{LinkStats, SiteRecord};

use super::QueryView;
use crate::executor::get_max_allocation_end;
use crate::origin::{GridView, JobComment};
use crate::peers::build_local_site_record;
use crate::state::Node;

/// The maximum number of classes in one backlog view.
const MAX_PENDING_CLASS_VIEWS: usize = 1000;

impl QueryView<'_> {
    pub fn build_server_view(&self, caller: &Caller, role: Role) -> ServerView {
        let recovery_alert = self.context.state.recovery.as_ref().map(|recovery| {
            let sites: Vec<&str> =
                recovery.awaited_executors.iter().map(SiteName::as_str).collect();
            format!(
                "restored from a backup: pending jobs wait for the recovery reports of {}",
                sites.join(", ")
            )
        });
        let policy_alert = self.context.verifier.as_ref().err().map(ToString::to_string);
        ServerView {
            site: self.context.state.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            now: self.context.now.wall,
            caller: caller.name.clone(),
            role,
            default_queue: self.context.get_policy().default_queue.clone(),
            jobs: self.origin.job_counts().get_total_counts(),
            alerts: policy_alert
                .into_iter()
                .chain(recovery_alert)
                .chain(self.executor.iter_fence_alerts(self.context))
                .chain(self.context.scheduler.get_alerts())
                .collect(),
            format_version: self.context.state.version,
            problems: self.list_problems(),
        }
    }

    pub fn list_node_views(&self) -> Vec<NodeView> {
        self.context
            .state
            .nodes
            .iter()
            .map(|(name, node)| self.build_node_view(name, node))
            .collect()
    }

    fn build_node_view(&self, name: &NodeName, node: &Node) -> NodeView {
        let agent = self.executor.agents().get(name);
        let report = agent.map(|agent| &agent.report);
        let drain_reason = self.executor.get_drain_reason(name, node);
        let collector_error = report.and_then(|report| report.collector_error.clone());
        let mut view = NodeView {
            name: name.clone(),
            host: node.hardware.host.clone(),
            scope: self.context.state.get_node_scope(node),
            state: NodeState::Free,
            comment: drain_reason
                .clone()
                .or_else(|| {
                    self.executor
                        .launch_failures()
                        .describe_cooldown(name, self.context.now.monotonic)
                })
                .or_else(|| collector_error.clone())
                .or_else(|| {
                    Some(format!("cannot confine {}", report?.confinement_warning.as_ref()?))
                }),
            collector_error,
            last_contact: agent
                .filter(|agent| !agent.is_registered())
                .and_then(|agent| agent.last_contact),
            ncpus: node.hardware.ncpus,
            mem: node.hardware.mem,
            ngpus: node.hardware.gpus.len() as u32,
            used_cpus: 0,
            used_mem: ByteSize::ZERO,
            used_gpus: 0,
            load: report.map_or(0, |report| report.load),
            resources: self.context.scheduler.get_node_resources(name),
            maintenance: node
                .maintenance
                .filter(|window| window.until.is_none_or(|end| end > self.context.now.wall)),
            jobs: Vec::new(),
            format_version: self.executor.get_node_version(name),
        };
        let mut is_exclusive = false;
        let runs =
            node.launches.values().filter_map(|attempt| self.context.state.runs.get(attempt));
        for run in runs.filter(|run| run.has_processes()) {
            let (assignment, mut ncpus) = (&run.assignment, 0);
            let uses_admin_slot = assignment.start_kind == StartKind::AdminSlot;
            let (vm_mode, is_suspended) =
                (assignment.spec.request.get_vm_mode(), run.is_suspended());
            // The resources of a job in a cluster are already counted in its VM.
            let is_counted = !uses_admin_slot && !matches!(vm_mode, Some(VmMode::InCluster(_)));
            let slices = assignment.class.request.iter_placed_chunks(&assignment.placement);
            for (_, chunk, count) in slices.filter(|slice| slice.0 == name) {
                ncpus += count * u64::from(chunk.ncpus);
                if is_counted {
                    view.used_mem.0 += match vm_mode {
                        None => chunk.mem.saturating_mul(count).0,
                        Some(_) if is_suspended => 0,
                        Some(_) => {
                            self.context.get_policy().execution.vm.compute_host_mem(chunk.mem).0
                        }
                    };
                    view.used_gpus += count * u64::from(chunk.ngpus);
                }
            }
            if is_counted && !is_suspended {
                view.used_cpus += ncpus;
                is_exclusive |= assignment.class.request.place.exclusive;
            }
            let (job, account) = (assignment.attempt.job.clone(), assignment.account.clone());
            let (start, end) =
                (run.started.unwrap_or(run.launched), get_max_allocation_end(self.context, run));
            view.jobs.push(NodeJobView {
                job,
                account,
                ncpus,
                uses_admin_slot,
                is_suspended,
                start,
                end,
            });
        }
        view.state = if !self.executor.is_node_registered(name) {
            NodeState::Unreachable
        } else if view.ncpus == 0 {
            NodeState::SubmitHost
        } else if drain_reason.is_some() {
            NodeState::Drained
        } else if node.maintenance_queue
            || view.maintenance.is_some_and(|window| window.from <= self.context.now.wall)
        {
            NodeState::Maintenance
        } else if is_exclusive {
            NodeState::Exclusive
        } else if view.used_cpus >= view.ncpus.into() {
            NodeState::Busy
        } else {
            NodeState::Free
        };
        view
    }

    pub fn list_queue_views(&self) -> Vec<QueueView> {
        let declared = self
            .context
            .get_policy()
            .queues
            .iter()
            .map(|(name, queue)| (name.clone(), queue.kind, queue.get_max_walltime()));
        let reserved = self.context.state.reservations.iter().map(|(&number, reservation)| {
            (
                QueueName::from_reservation_number(number),
                QueueKind::Local,
                Some(reservation.request.walltime),
            )
        });
        let build_view = |(name, kind, max_walltime): (QueueName, _, _)| {
            let members = if self.context.is_queue_exported(&name) {
                self.list_queue_members(&name)
            } else {
                Vec::new()
            };
            let jobs = self.origin.job_counts().get_queue_counts(&name);
            (
                name.clone(),
                QueueView { name, kind, max_walltime, jobs, remote_job_count: 0, members },
            )
        };
        let mut views: BTreeMap<QueueName, QueueView> =
            declared.chain(reserved).map(build_view).collect();
        for run in self
            .context
            .state
            .runs
            .values()
            .filter(|run| run.assignment.is_remote && run.has_processes())
        {
            if let Some(view) = views.get_mut(&run.assignment.class.queue) {
                view.remote_job_count += 1;
            }
        }
        views.into_values().collect()
    }

    fn list_queue_members(&self, queue: &QueueName) -> Vec<(SiteName, u64)> {
        let is_member =
            |site: &&SiteName| self.federation.is_queue_shared(self.context, site, queue);
        let count_advertised =
            |site: &SiteName| (site.clone(), self.executor.count_advertised_jobs(site, queue));
        self.context.state.peers.keys().filter(is_member).map(count_advertised).collect()
    }

    pub fn list_site_views(&self) -> Vec<SiteView> {
        let local_record =
            build_local_site_record(self.context, self.origin, self.executor, self.federation);

        let known_sites = self.federation.directory().iter().map(|entry| &entry.record.name);
        let untrusted_sites = known_sites.filter(|&site| {
            !self.context.is_local_site(site) && !self.context.state.peers.contains_key(site)
        });
        let others = self
            .context
            .state
            .peers
            .keys()
            .chain(untrusted_sites)
            .map(|site| self.build_site_view(site, self.federation.get_site_record(site)));
        let mut views: Vec<SiteView> =
            [self.build_site_view(&local_record.name, Some(&local_record))]
                .into_iter()
                .chain(others)
                .collect();
        let view_indexes: BTreeMap<SiteName, usize> =
            views.iter().map(|view| view.name.clone()).zip(0..).skip(1).collect();
        for &view_index in self
            .context
            .state
            .attempts
            .values()
            .filter_map(|attempt| view_indexes.get(&attempt.executor))
        {
            views[view_index].outbound_attempts += 1;
        }
        for &view_index in
            self.context.state.runs.keys().filter_map(|attempt| view_indexes.get(&attempt.job.site))
        {
            views[view_index].inbound_attempts += 1;
        }
        views
    }

    fn build_site_view(&self, name: &SiteName, record: Option<&SiteRecord>) -> SiteView {
        let (peer, session) =
            (self.context.state.peers.get(name), self.context.peer_sessions.get(name));
        let load = record.map(|record| record.load).unwrap_or_default();
        let is_current = self.context.is_reachable(name);
        let last_contact = if is_current {
            Some(self.context.now.wall)
        } else {
            session.and_then(|peer_session| peer_session.last_contact)
        };
        // While a site is reachable its record is current, since it would have sent any update.
        let received = self
            .federation
            .directory()
            .get(name)
            .map(|entry| self.context.now.monotonic.duration_since(entry.received_at));
        let since_contact =
            last_contact.map(|contact_time| self.context.now.wall.duration_since(contact_time));
        let age = received.into_iter().chain(since_contact).min().unwrap_or(DurationMs::ZERO);
        let queues = record.into_iter().flat_map(|record| record.queues.values());
        let images: BTreeSet<_> = queues.flat_map(|member| member.capacity.list_images()).collect();
        let build_connection_view = |(site, stats): (&SiteName, &LinkStats)| ConnectionView {
            site: site.clone(),
            round_trip: stats.round_trip,
            inbound_attempts: stats.inbound_attempts,
        };
        SiteView {
            name: name.clone(),
            state: match peer {
                _ if self.context.is_local_site(name) => PeerState::Local,
                None => PeerState::Untrusted,
                Some(_) if is_current => PeerState::Up,
                Some(_) => PeerState::Unreachable(
                    session.and_then(|session| session.disconnect_cause.clone()),
                ),
            },
            endorsed_by: peer.and_then(|peer| peer.endorsed_by.clone()),
            last_contact,
            round_trip: session.and_then(|session| session.round_trip),
            record_age: record.map(|_| age),
            version: record.map(|record| record.software.clone()).unwrap_or_default(),
            addresses: record.map(|record| record.addresses.clone()).unwrap_or_default(),
            queues: record.into_iter().flat_map(|record| record.queues.keys().cloned()).collect(),
            images: images.into_iter().map(Into::into).collect(),
            node_count: load.node_count,
            ncpus: load.ncpus,
            used_cpus: load.used_cpus,
            pending_count: load.pending_count,
            format_version: self.context.peer_sessions.get_version(name),
            shared_queues: peer
                .map(|_| Vec::from_iter(self.federation.list_shared_queues(self.context, name))),
            outbound_attempts: 0,
            inbound_attempts: 0,
            clock_offset_ms: session.and_then(|session| session.clock_offset_ms),
            connections: record
                .into_iter()
                .flat_map(|record| &record.connections)
                .map(build_connection_view)
                .collect(),
        }
    }

    pub fn list_share_views(&self) -> Vec<ShareView> {
        let fair_shares = self
            .context
            .scheduler
            .get_share_table(self.context.now.wall, &self.context.state.usage);
        fair_shares
            .into_iter()
            .map(|(name, fair_share, usage)| ShareView { name, share: fair_share, usage })
            .collect()
    }

    pub fn list_pending_class_views(&self) -> Vec<PendingClassView> {
        let class_queues = self.origin.class_queues().values();
        let mut first_jobs: Vec<(JobNumber, u64)> = class_queues
            .filter_map(|class_queue| Some((*class_queue.jobs.keys().next()?, class_queue.total)))
            .collect();
        first_jobs.sort_unstable();
        let build_view = |(number, count)| {
            let view = self.context.state.find_job(number)?;
            let (class, status) =
                (view.class.clone(), view.build_status(None, self.context.now.wall));
            let (comment, estimated_start) = self.origin.build_job_comment(
                self.context,
                GridView::new(self.executor, self.federation),
                &status,
            );
            let comment = comment?;
            let can_never_run = matches!(comment, JobComment::CanNeverRun(_));
            let (first_job, queued_at, reason) =
                (status.id, status.submitted_at, comment.to_string());
            Some(PendingClassView {
                first_job,
                queued_at,
                count,
                class,
                reason,
                can_never_run,
                estimated_start,
            })
        };
        first_jobs.into_iter().take(MAX_PENDING_CLASS_VIEWS).filter_map(build_view).collect()
    }
}
