//! Runs the site's health checks and collectors, and monitors the configured network adapters.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hansa_agent_system::hardware::read_file_or_empty;
use hansa_agent_system::hook::{self, HookError};
use hansa_agent_system::launcher::format_variable;
use hansa_model::policy::{ExecutionConfig, Probe};
use hansa_model::{DurationMs, Resources, Text};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use super::{AgentContext, AgentEvent};

const MIN_PROBE_INTERVAL: DurationMs = DurationMs::from_secs(1);
const ADAPTER_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The maximum number of resource values that one collector may report.
const MAX_COLLECTOR_VALUES: usize = 256;
const MAX_VALUE_LINE_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ProbeSource {
    Adapter(Text),
    Check(Text),
    Collector(Text),
}

pub struct ProbeResult(ProbeSource, ProbeState);

#[derive(Debug, Default, PartialEq, Eq)]
struct ProbeState {
    error_message: Option<String>,
    values: Resources,
}

#[derive(Default)]
pub struct ProbeManager {
    tasks: JoinSet<()>,
    states: BTreeMap<ProbeSource, ProbeState>,
}

impl ProbeManager {
    /// Restarts all probes. A probe that is still configured keeps its last result until it runs
    /// again.
    pub fn restart_probes(&mut self, execution: &ExecutionConfig, context: &Arc<AgentContext>) {
        self.tasks = JoinSet::new();
        let mut previous_states = std::mem::take(&mut self.states);
        let mut retain_state = |source: &ProbeSource| {
            self.states.insert(source.clone(), previous_states.remove(source).unwrap_or_default());
        };
        let checks = execution
            .health_checks
            .iter()
            .map(|(name, probe)| (ProbeSource::Check(name.clone()), probe));
        let collectors = execution
            .collectors
            .iter()
            .map(|(name, probe)| (ProbeSource::Collector(name.clone()), probe));
        for (source, probe) in checks.chain(collectors) {
            retain_state(&source);
            self.tasks.spawn(run_probe_loop(context.clone(), source, probe.clone()));
        }
        self.tasks
            .spawn(super::vm_resources::poll_vm_resources(context.clone(), execution.vm.clone()));
        for name in &execution.adapters {
            retain_state(&ProbeSource::Adapter(name.clone()));
            self.tasks.spawn(watch_adapter(context.clone(), name.clone()));
        }
    }

    /// Records a probe result and returns whether it changed.
    pub fn record_result(&mut self, ProbeResult(source, state): ProbeResult) -> bool {
        let current = self.states.get_mut(&source).filter(|current| **current != state);
        current.map(|current| *current = state).is_some()
    }

    pub fn get_health_errors(&self) -> Option<String> {
        self.join_errors(|source| !matches!(source, ProbeSource::Collector(_)))
    }

    pub fn get_collector_errors(&self) -> Option<String> {
        self.join_errors(|source| matches!(source, ProbeSource::Collector(_)))
    }

    fn join_errors(&self, is_included: impl Fn(&ProbeSource) -> bool) -> Option<String> {
        let states = self.states.iter().filter(|(source, _)| is_included(source));
        let error_messages = states.filter_map(|(_, state)| state.error_message.clone());
        error_messages.reduce(|joined, error_message| format!("{joined}; {error_message}"))
    }

    pub fn get_collected_resources(&self) -> Resources {
        self.states.values().flat_map(|state| state.values.clone()).collect()
    }
}

async fn run_probe_loop(context: Arc<AgentContext>, source: ProbeSource, probe: Probe) {
    loop {
        let (command, timeout) = (probe.command.clone(), probe.timeout);
        let variables = Vec::from_iter(format_variable(
            "HANSA_NODE",
            context.server_connection.node().as_str(),
        ));
        if let Ok(result) =
            spawn_blocking(move || hook::run_hook(&command, timeout, &variables)).await
        {
            context.send_event(AgentEvent::Probe(ProbeResult(
                source.clone(),
                evaluate_probe_result(&source, result),
            )));
        }
        sleep(probe.every.max(MIN_PROBE_INTERVAL).into()).await;
    }
}

fn evaluate_probe_result(source: &ProbeSource, result: Result<Vec<u8>, HookError>) -> ProbeState {
    let mut state = ProbeState::default();
    match (source, result) {
        (ProbeSource::Check(name), Err(error)) => {
            state.error_message = Some(format!("health check {name} fails: {error}"))
        }
        (ProbeSource::Collector(_), Ok(output)) => {
            state.values = parse_collector_output(&String::from_utf8_lossy(&output))
        }
        // The collector's values are dropped, so that no job is matched against stale ones.
        (ProbeSource::Collector(name), Err(error)) => {
            state.error_message = Some(format!("collector {name} fails: {error}"))
        }
        _ => {}
    }
    state
}

fn parse_collector_output(output: &str) -> Resources {
    let pairs = output.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let (name, value) =
            line.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
        let is_name =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let is_valid_value =
            line.len() <= MAX_VALUE_LINE_BYTES && !value.contains(char::is_control);
        (is_name && is_valid_value).then(|| (name.into(), value.into()))
    });
    pairs.take(MAX_COLLECTOR_VALUES).collect()
}

async fn watch_adapter(context: Arc<AgentContext>, name: Text) {
    let mut was_present = false;
    loop {
        let state = read_file_or_empty(Path::new("/sys/class/net").join(&*name).join("operstate"));
        let error_message = match state.trim() {
            "" => was_present.then(|| format!("network adapter {name} is gone")),
            // Drivers that do not track link state report "unknown" when they are up.
            "up" | "unknown" => None,
            other => Some(format!("network adapter {name} is {other}")),
        };
        was_present |= !state.is_empty();
        context.send_event(AgentEvent::Probe(ProbeResult(
            ProbeSource::Adapter(name.clone()),
            ProbeState { error_message, ..ProbeState::default() },
        )));
        sleep(ADAPTER_POLL_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_collector_output_skips_invalid_lines() {
        let actual = parse_collector_output(
            "\u{feff}a=1\r\n\n# note\n b = x=y \nbad name=1\n=2\nc=\x1b[0m\n",
        );
        assert_eq!(actual, [("a".into(), "1".into()), ("b".into(), "x=y".into())].into());
    }
}
