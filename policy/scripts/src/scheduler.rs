//! A scheduler plugin that calls a script's `priority(job)` and `node_score(job, node)`.
//!
//! A failing script raises an alert and is disabled for `RETRY_DELAY`, during which the built-in
//! order is used.

use std::collections::BTreeMap;
use std::sync::Arc;

use hansa_model::policy::{Policy, PolicySource};
use hansa_model::{DurationMs, NodeName, Resources, TimestampMs, UserName};
use hansa_scheduler::{PluginError, PluginJob, PluginNode, SchedulerPlugin};
use jiff::tz::TimeZone;
use mlua::{Lua, Value};
use serde::Serialize;

use crate::job::{self, JobTable, Submitter};
use crate::sandbox::{self, Sandbox, ScriptError};
use crate::windows;

/// How long a script is disabled after a failure.
const RETRY_DELAY: DurationMs = DurationMs::from_secs(60);
/// A cycle's step budget, as a multiple of the step limit of one call.
const CYCLE_STEP_MULTIPLIER: u64 = 100;
/// Name of the job-wide resource that selects a trial script.
const TRIAL_RESOURCE: &str = "scheduler";

pub struct ScriptScheduler {
    policy: Arc<Policy>,
    zone: Result<TimeZone, jiff::Error>,
    /// Scripts keyed by path.
    scripts: BTreeMap<String, SchedulerScript>,
    /// Path of the active script. `active_until` is the time at which it must be re-evaluated.
    active_path: Option<String>,
    active_until: Option<TimestampMs>,
    now: TimestampMs,
}

struct SchedulerScript {
    sandbox: Sandbox,
    /// The functions that the script defines. `None` until the script has been loaded.
    functions: Option<DefinedFunctions>,
    remaining_cycle_steps: u64,
    /// The last error and the retry time. Cleared by a successful call.
    failure: Option<(ScriptError, TimestampMs)>,
}

#[derive(Clone, Copy)]
struct DefinedFunctions {
    has_priority: bool,
    has_node_score: bool,
}

#[derive(Serialize)]
struct PendingJobTable<'a> {
    #[serde(flatten)]
    job: JobTable,
    runs_as: &'a UserName,
    now: i64,
    waited: f64,
    waiting: u64,
    builtin_priority: f64,
    expected_run: u64,
    running_jobs: u64,
    running_cpus: u64,
    usage_hours: f64,
}

#[derive(Serialize)]
struct ScriptNodeTable<'a> {
    name: &'a NodeName,
    ncpus: u64,
    free_cpus: u64,
    mem: u64,
    free_mem: u64,
    load: f64,
    resources: &'a Resources,
}

impl ScriptScheduler {
    /// Returns `None` if the policy has no scheduling script. Each script is loaded on first use.
    pub fn new(policy: &Arc<Policy>, source: &PolicySource) -> Option<Self> {
        let references =
            policy.scripts.iter_references().filter(|reference| !reference.is_verifier);
        let scripts = references.filter_map(|reference| {
            let (text, limits) = (source.scripts.get(reference.path)?, (&policy.scripts).into());
            let sandbox = Sandbox::new(reference.path, text, limits, |_| Ok(()));
            let script = SchedulerScript {
                sandbox,
                functions: None,
                remaining_cycle_steps: 0,
                failure: None,
            };
            Some((reference.path.to_owned(), script))
        });
        let scripts: BTreeMap<_, _> = scripts.collect();
        (!scripts.is_empty()).then(|| Self {
            policy: policy.clone(),
            zone: TimeZone::get(&policy.scripts.time_zone),
            scripts,
            active_path: None,
            active_until: Some(TimestampMs(i64::MIN)),
            now: TimestampMs::default(),
        })
    }

    /// Checks that the script at `path` loads.
    pub fn check_script(&mut self, path: &str) -> Result<(), ScriptError> {
        self.scripts.get_mut(path).map_or(Ok(()), |script| script.load_functions().map(drop))
    }

    pub fn check_time_zone(&self) -> Result<(), jiff::Error> {
        self.zone.as_ref().map(drop).map_err(jiff::Error::clone)
    }

    /// Returns the path of the trial script that `job` requests if it is ready, or else that of the
    /// active script if it is ready.
    fn select_script_path(&self, job: &PluginJob) -> Option<&String> {
        let requested_trial = job.class.request.job_wide.get(TRIAL_RESOURCE);
        let trial = requested_trial.and_then(|name| self.policy.scripts.trials.get(name));
        let is_ready = |path: &&String| {
            self.scripts.get(*path).is_some_and(|script| script.is_ready(self.now))
        };
        trial.into_iter().chain(&self.active_path).find(is_ready)
    }

    fn get_defined_functions(&self, job: &PluginJob) -> Option<DefinedFunctions> {
        self.scripts.get(self.select_script_path(job)?)?.functions
    }

    /// Runs `operation` on the job's script. Returns `None` if there is no script or a trial script
    /// failed. Only a failure of the active script is an error, since only that invalidates the
    /// order of the entire cycle.
    fn call_script<T>(
        &mut self,
        job: &PluginJob,
        operation: impl FnOnce(&mut SchedulerScript, &PendingJobTable) -> Result<T, ScriptError>,
    ) -> Result<Option<T>, ScriptError> {
        let path = self.select_script_path(job).cloned();
        let Some(script) = path.as_ref().and_then(|path| self.scripts.get_mut(path)) else {
            return Ok(None);
        };
        let result = operation(script, &PendingJobTable::new(job, self.now));
        script.failure = result.as_ref().err().map(|error| (error.clone(), self.now + RETRY_DELAY));
        match result {
            Err(error) if path == self.active_path => Err(error),
            result => Ok(result.ok()),
        }
    }

    fn update_active_script(&mut self, now: TimestampMs) -> Result<(), jiff::Error> {
        let scripts = &self.policy.scripts;
        let zone = self.zone.as_ref().map_err(jiff::Error::clone)?;
        let (window, next_boundary) = windows::find_active_window(&scripts.shifts, zone, now);
        self.active_path = window.map_or(&scripts.scheduler, |window| &window.scheduler).clone();
        self.active_until = next_boundary;
        Ok(())
    }
}

impl SchedulerPlugin for ScriptScheduler {
    fn begin_cycle(&mut self, now: TimestampMs) -> Result<bool, PluginError> {
        if now < self.now || self.active_until.is_some_and(|until| now >= until) {
            self.update_active_script(now)?;
        }
        self.now = now;
        let mut is_needed = false;
        for (path, script) in &mut self.scripts {
            let is_trial = self.policy.scripts.trials.values().any(|trial| trial == path);
            if is_trial || self.active_path.as_ref() == Some(path) {
                script.begin_cycle(now, self.policy.scripts.max_steps * CYCLE_STEP_MULTIPLIER);
                is_needed |= script.is_ready(now);
            }
        }
        Ok(is_needed)
    }

    fn compute_priority(&mut self, job: &PluginJob) -> Result<Option<f64>, PluginError> {
        if !self.get_defined_functions(job).is_some_and(|functions| functions.has_priority) {
            return Ok(None);
        }
        let priority = self.call_script(job, |script, job| {
            script.run_with_cycle_budget(|lua| {
                call_numeric_function(lua, "priority", job::to_lua_table(lua, job)?)
            })
        })?;
        // A trial script that has just failed is now disabled, so retry with the active script.
        priority.map_or_else(|| self.compute_priority(job), Ok)
    }

    fn can_rank_nodes(&self, job: &PluginJob) -> bool {
        self.get_defined_functions(job).is_some_and(|functions| functions.has_node_score)
    }

    fn rank_nodes(
        &mut self,
        job: &PluginJob,
        nodes: &[PluginNode],
    ) -> Result<Vec<usize>, PluginError> {
        Ok(self.call_script(job, |script, job| script.rank_nodes(job, nodes))?.unwrap_or_default())
    }

    fn get_next_change_time(&self, now: TimestampMs) -> Option<TimestampMs> {
        let retries = self.scripts.values().filter_map(|script| Some(script.failure.as_ref()?.1));
        retries.chain(self.active_until).filter(|time| *time > now).min()
    }

    fn get_alerts(&self) -> Vec<String> {
        let failures = self.scripts.values().filter_map(|script| script.failure.as_ref());
        failures
            .map(|(error, _)| format!("a scheduling script is temporarily disabled: {error}"))
            .collect()
    }
}

impl SchedulerScript {
    fn load_functions(&mut self) -> Result<DefinedFunctions, ScriptError> {
        let is_defined = |lua: &Lua, name| {
            sandbox::get_global_function(lua, name).map(|function| function.is_some())
        };
        let (functions, _) = self.sandbox.run_operation(|lua| {
            Ok(DefinedFunctions {
                has_priority: is_defined(lua, "priority")?,
                has_node_score: is_defined(lua, "node_score")?,
            })
        })?;
        if !functions.has_priority && !functions.has_node_score {
            let cause = "the script defines neither priority(job) nor node_score(job, node)";
            return Err(self.sandbox.build_error(cause));
        }
        Ok(*self.functions.insert(functions))
    }

    fn begin_cycle(&mut self, now: TimestampMs, steps: u64) {
        self.remaining_cycle_steps = steps;
        if self.functions.is_none() && !self.is_disabled(now) {
            self.failure = self.load_functions().err().map(|error| (error, now + RETRY_DELAY));
        }
    }

    fn is_disabled(&self, now: TimestampMs) -> bool {
        self.failure.as_ref().is_some_and(|(_, retry_at)| now < *retry_at)
    }

    fn is_ready(&self, now: TimestampMs) -> bool {
        self.functions.is_some() && !self.is_disabled(now)
    }

    fn run_with_cycle_budget<T>(
        &mut self,
        operation: impl FnOnce(&Lua) -> mlua::Result<T>,
    ) -> Result<T, ScriptError> {
        let (value, steps) = self.sandbox.run_operation(operation)?;
        let remaining = self.remaining_cycle_steps.checked_sub(steps);
        self.remaining_cycle_steps = remaining.ok_or_else(|| {
            self.sandbox.build_error("the script took too many steps in one scheduling cycle")
        })?;
        Ok(value)
    }

    /// Returns the indexes of the nodes that have a score, highest first. Ties keep the built-in
    /// order.
    fn rank_nodes(
        &mut self,
        job: &PendingJobTable,
        nodes: &[PluginNode],
    ) -> Result<Vec<usize>, ScriptError> {
        let job = self.run_with_cycle_budget(|lua| job::to_lua_table(lua, job))?;
        let mut scored = Vec::with_capacity(nodes.len());
        for (index, node) in nodes.iter().enumerate() {
            let node = ScriptNodeTable::from(node);
            let score = self.run_with_cycle_budget(|lua| {
                call_numeric_function(lua, "node_score", (&job, job::to_lua_table(lua, &node)?))
            })?;
            scored.extend(score.map(|score| (index, score)));
        }
        scored.sort_by(|a, b| b.1.total_cmp(&a.1));
        Ok(scored.into_iter().map(|(index, _)| index).collect())
    }
}

/// Calls the script's function `name`, which must return a finite number or nil.
fn call_numeric_function(
    lua: &Lua,
    name: &str,
    arguments: impl mlua::IntoLuaMulti,
) -> mlua::Result<Option<f64>> {
    let Some(function) = sandbox::get_global_function(lua, name)? else { return Ok(None) };
    match function.call(arguments)? {
        Value::Nil => Ok(None),
        Value::Integer(number) => Ok(Some(number as f64)),
        Value::Number(number) if number.is_finite() => Ok(Some(number)),
        _ => Err(mlua::Error::runtime(format!("{name} must return a finite number, or nil"))),
    }
}

impl<'a> PendingJobTable<'a> {
    fn new(job: &PluginJob<'a>, now: TimestampMs) -> Self {
        let owner = &job.class.owner;
        let submitter = Submitter {
            user: &owner.name,
            site: Some(&owner.site),
            groups: &[],
            is_remote: job.is_remote,
        };
        Self {
            job: JobTable::from_class(submitter, job.class),
            runs_as: job.account,
            now: now.as_secs(),
            waited: job.wait_time.0 as f64 / 1000.0,
            waiting: job.pending_count,
            builtin_priority: job.priority,
            expected_run: job.expected_runtime.as_secs(),
            running_jobs: job.running_jobs,
            running_cpus: job.running_cpus,
            usage_hours: job.usage_hours,
        }
    }
}

impl<'a> From<&PluginNode<'a>> for ScriptNodeTable<'a> {
    fn from(node: &PluginNode<'a>) -> Self {
        let &PluginNode { name, ncpus, free_cpus, resources, .. } = node;
        let (mem, free_mem, load) = (node.mem.0, node.free_mem.0, f64::from(node.load) / 100.0);
        Self { name, ncpus, free_cpus, mem, free_mem, load, resources }
    }
}
