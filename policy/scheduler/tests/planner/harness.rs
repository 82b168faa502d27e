//! Test harness: a scheduler with a manual clock, and a `qsub`-like syntax for jobs.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_model::policy::{Policy, PolicySource};
use hansa_model::{
    Arrangement, ByteSize, Chunk, DurationMs, EquivalenceClass, FileAccess, Gpu, Hardware,
    JobNumber, MaintenanceWindow, ResourceRequest, TimestampMs, UserId,
};
use hansa_scheduler::{
    DecayedUsage, MappedClass, NodeInfo, PendingStatus, Scheduler, StartDecision,
};

const BASE_POLICY: &str = "
    queues.q.kind = 'global'
    queues.admin.kind = 'admin'
    queues.repair.kind = 'maintenance'
    execution.kill_grace = 0
";

pub struct SchedulerHarness {
    pub scheduler: Scheduler,
    pub decayed_usage: DecayedUsage,
    pub now: TimestampMs,
    pub nodes: BTreeMap<String, NodeInfo>,
    /// Local jobs, indexed by job number.
    pub jobs: Vec<MappedClass>,
    pub running: Vec<(StartDecision, TimestampMs)>,
}

/// Returns the index in [`SchedulerHarness::jobs`] by which tests refer to the job of `start`.
pub fn get_job_index(start: &StartDecision) -> Option<u64> {
    start.job.map(u64::from)
}

pub fn parse_policy(text: &str) -> Arc<Policy> {
    Arc::new(Policy::parse(&PolicySource::from(format!("{BASE_POLICY}\n{text}").as_str())).unwrap())
}

/// Parses a job such as `2:ncpus=4+mem=1gb walltime=60 user=ann@here place=scatter`. Unknown keys
/// become job-wide resources.
pub fn parse_class(text: &str) -> MappedClass {
    let (select, options) = text.split_once(' ').unwrap_or((text, ""));
    let chunks = select.split('+').map(parse_chunk).collect();
    let mut class = EquivalenceClass {
        owner: UserId { name: "ann".parse().unwrap(), site: "here".parse().unwrap() },
        group: None,
        project: None,
        queue: "q".parse().unwrap(),
        priority: 0,
        request: ResourceRequest {
            chunks,
            walltime: DurationMs::from_secs(100),
            ..ResourceRequest::default()
        },
        file_access: FileAccess::Any,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    };
    for (key, value) in options.split_whitespace().map(|option| option.split_once('=').unwrap()) {
        let request = &mut class.request;
        match (key, value) {
            ("user", _) => {
                let (name, site) = value.split_once('@').unwrap_or((value, "here"));
                class.owner = UserId { name: name.parse().unwrap(), site: site.parse().unwrap() };
            }
            ("group", _) => class.group = value.parse().ok(),
            ("project", _) => class.project = value.parse().ok(),
            ("queue", _) => class.queue = value.parse().unwrap(),
            ("priority", _) => class.priority = value.parse().unwrap(),
            ("walltime", _) => request.walltime = value.parse().unwrap(),
            ("reserve", _) => request.reserve = true,
            ("place", "free") => {}
            ("place", "pack") => request.place.arrangement = Arrangement::Pack,
            ("place", "scatter") => request.place.arrangement = Arrangement::Scatter,
            ("place", "excl") => request.place.exclusive = true,
            ("place", _) => request.place.group = Some(value.into()),
            _ => drop(request.job_wide.insert(key.into(), value.into())),
        }
    }
    MappedClass {
        id: class.compute_id(),
        account: class.owner.name.clone(),
        class: Arc::new(class),
    }
}

fn parse_chunk(text: &str) -> Chunk {
    let mut chunk = Chunk::default();
    for part in text.split(':') {
        match part.split_once('=') {
            None => chunk.count = part.parse().unwrap(),
            Some(("ncpus", value)) => chunk.ncpus = value.parse().unwrap(),
            Some(("ngpus", value)) => chunk.ngpus = value.parse().unwrap(),
            Some(("mem", value)) => chunk.mem = value.parse().unwrap(),
            Some((name, value)) => drop(chunk.resources.insert(name.into(), value.into())),
        }
    }
    chunk
}

impl SchedulerHarness {
    /// Creates a harness. `nodes` uses `select` syntax, and the nodes are named `n1`, `n2` and so
    /// on.
    pub fn new(policy_text: &str, nodes: &str) -> Self {
        let scheduler = Scheduler::new("here".parse().unwrap(), parse_policy(policy_text));
        let (decayed_usage, now) = (DecayedUsage::default(), TimestampMs(0));
        let (jobs, running) = (Vec::new(), Vec::new());
        let mut harness =
            Self { scheduler, decayed_usage, now, nodes: BTreeMap::new(), jobs, running };
        let nodes = nodes
            .split('+')
            .map(parse_chunk)
            .flat_map(|template| vec![template.clone(); template.count as usize]);
        for (number, node) in (1..).zip(nodes) {
            let gpu = Gpu { model: "a40".into(), mem: ByteSize::from_mib(48 << 10) };
            let hardware = Hardware {
                ncpus: node.ncpus,
                mem: node.mem,
                gpus: vec![gpu; node.ngpus as usize],
                resources: node.resources,
                ..Hardware::default()
            };
            harness.update_node(&format!("n{number}"), |info| {
                (info.hardware, info.is_available, info.is_reachable) = (hardware, true, true);
            });
        }
        harness
    }

    pub fn update_node(&mut self, name: &str, edit: impl FnOnce(&mut NodeInfo)) {
        let info = self.nodes.entry(name.into()).or_default();
        edit(info);
        self.scheduler.set_node(name.parse().unwrap(), info.clone());
    }

    pub fn set_maintenance(&mut self, name: &str, from: i64, until: Option<i64>) {
        let window = MaintenanceWindow {
            from: TimestampMs::from_secs(from),
            until: until.map(TimestampMs::from_secs),
        };
        self.update_node(name, |info| info.maintenance = Some(window));
    }

    pub fn submit_array(&mut self, text: &str, count: u64) -> u64 {
        let (mapped_class, number) = (parse_class(text), self.jobs.len() as u64);
        self.scheduler.set_pending_job(&mapped_class, JobNumber(number), self.now, count);
        self.jobs.push(mapped_class);
        number
    }

    pub fn submit_job(&mut self, text: &str) -> u64 {
        self.submit_array(text, 1)
    }

    /// Runs a cycle only if `needs_cycle` is true, so every test also checks that method.
    pub fn collect_starts(&mut self) -> Vec<StartDecision> {
        if !self.scheduler.needs_cycle(self.now) {
            return Vec::new();
        }
        let starts = self.scheduler.run_cycle(self.now, &self.decayed_usage).starts;
        self.running.extend(starts.iter().map(|start| (start.clone(), self.now)));
        starts
    }

    /// Runs a cycle if needed, and returns the numbers of the local jobs that start.
    pub fn run_cycle(&mut self) -> Vec<u64> {
        self.collect_starts().iter().filter_map(get_job_index).collect()
    }

    /// Submits a job and returns its placement, such as `n1*2+n2*1`, or an empty string if it does
    /// not start.
    pub fn submit_and_place(&mut self, text: &str) -> String {
        let job = self.submit_job(text);
        let assignments =
            self.collect_starts().into_iter().filter(|start| get_job_index(start) == Some(job));
        let assignments = assignments.flat_map(|start| start.placement);
        assignments
            .map(|assignment| format!("{}*{}", assignment.node, assignment.count))
            .collect::<Vec<_>>()
            .join("+")
    }

    pub fn set_time(&mut self, seconds: i64) -> &mut Self {
        self.now = TimestampMs::from_secs(seconds);
        self
    }

    pub fn finish_jobs_where(
        &mut self,
        should_finish: impl Fn(&StartDecision, TimestampMs) -> bool,
    ) {
        for (start, started_at) in
            self.running.extract_if(.., |(start, started_at)| should_finish(start, *started_at))
        {
            let runtime = self.now.duration_since(started_at);
            let charge = self.scheduler.compute_usage_charge(
                &start.mapped_class.class,
                &start.placement,
                runtime,
            );
            self.decayed_usage.record_charge(&charge, self.now);
            self.scheduler.release_allocation(start.allocation, Some(runtime));
        }
    }

    pub fn finish_job(&mut self, job: u64) -> &mut Self {
        self.finish_jobs_where(|start, _| get_job_index(start) == Some(job));
        self
    }

    pub fn get_pending_status(&mut self, job: u64) -> PendingStatus {
        self.scheduler.explain_pending_job(
            self.now,
            &self.decayed_usage,
            &self.jobs[job as usize],
            Some(JobNumber(job)),
        )
    }

    pub fn format_pending_reason(&mut self, job: u64) -> String {
        self.get_pending_status(job).reason.to_string()
    }

    pub fn get_estimated_start(&mut self, job: u64) -> Option<i64> {
        self.get_pending_status(job).estimated_start.map(TimestampMs::as_secs)
    }
}
