//! The scenario that a seed generates. Each enables only some faults, so that one fault does not
//! mask another.

use fastrand::Rng;
use hansa_model::{ByteSize, DurationMs, Version};

use crate::faults::Fault;
use crate::lending::LendingScenario;
use crate::upgrades::PREVIOUS_VERSION;

/// The CPU count of every node.
pub(crate) const NODE_CPU_COUNT: u32 = 2;
/// The CPUs, memory, GPUs and scratch space of every node.
pub(crate) const NODE_AMOUNTS: [u64; 4] = [NODE_CPU_COUNT as u64, 4 << 30, 1, 10 << 30];
pub(crate) const DEFAULT_MEM: ByteSize = ByteSize::from_mib(100);
pub(crate) const KILL_GRACE: DurationMs = DurationMs::from_secs(1);

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub sites: Vec<SiteScenario>,
    /// How long faults are injected and users submit jobs.
    pub fault_phase_duration: DurationMs,
    pub job_count: usize,
    /// The interval between bursts of submissions. Bursts make jobs overflow to other sites.
    pub burst_interval: DurationMs,
    /// Whether sites share random queues and jobs have random site lists.
    pub varies_consent: bool,
    pub faults: Vec<Fault>,
    /// The mean time between faults.
    pub fault_interval: DurationMs,
    pub fault_rates: NetworkFaultRates,
    /// The Raft tick interval. Longer than a real server's, because idle heartbeats only slow the
    /// simulation.
    pub tick_interval: DurationMs,
    /// `max_entry_bytes` and `snapshot_bytes` are often small, so that batches span entries and
    /// logs are compacted frequently.
    pub max_entry_bytes: usize,
    pub snapshot_bytes: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct SiteScenario {
    pub replica_count: usize,
    pub node_count: usize,
    pub has_fencing: bool,
    /// The preemption modes of the `urgent` queue. Empty if it does not preempt.
    pub preempt_modes: &'static [&'static str],
    /// The initial format version of the site's processes.
    pub version: Version,
    pub lending: LendingScenario,
}

/// Message fault rates, per thousand messages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NetworkFaultRates {
    pub lost: u32,
    pub duplicated: u32,
    /// The rate of messages delayed by up to several seconds, so that messages are reordered.
    pub delayed: u32,
}

pub(crate) fn pick_random_element<T: Copy, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    choices[random.usize(..N)]
}

impl Scenario {
    pub fn generate_random(random: &mut Rng) -> Self {
        let generate_site = |random: &mut Rng| SiteScenario {
            replica_count: pick_random_element(random, [1, 1, 1, 1, 3, 3, 3, 5]),
            node_count: random.usize(1..=3),
            has_fencing: random.u8(..4) == 0,
            preempt_modes: pick_random_element(
                random,
                [
                    &[][..],
                    &[],
                    &["suspend", "requeue"],
                    &["checkpoint", "suspend"],
                    &["checkpoint", "requeue"],
                ],
            ),
            version: pick_random_element(
                random,
                [PREVIOUS_VERSION, Version::CURRENT, Version::CURRENT],
            ),
            lending: LendingScenario::default(),
        };
        // Half of the grids restrict nothing, so that many jobs run remotely.
        let has_restrictions = random.bool();
        let generate_site = |random: &mut Rng| {
            let mut site = generate_site(random);
            if has_restrictions {
                site.lending = LendingScenario::generate_random(random, site.version);
            }
            site
        };
        let fault_odds = pick_random_element(random, [2, 2, 5]);
        Self {
            sites: (0..pick_random_element(random, [1, 2, 2, 2, 3, 3, 3, 4]))
                .map(|_| generate_site(random))
                .collect(),
            fault_phase_duration: DurationMs::from_secs(30),
            job_count: random.usize(10..50),
            burst_interval: DurationMs(pick_random_element(random, [1, 5000, 12_000])),
            varies_consent: has_restrictions,
            faults: Fault::ALL.into_iter().filter(|_| random.u8(..fault_odds) == 0).collect(),
            fault_interval: DurationMs(pick_random_element(random, [700, 1500, 4000])),
            fault_rates: NetworkFaultRates {
                lost: pick_random_element(random, [0, 10, 50, 200]),
                duplicated: pick_random_element(random, [0, 20, 200]),
                delayed: pick_random_element(random, [0, 20, 150]),
            },
            tick_interval: DurationMs(150),
            max_entry_bytes: pick_random_element(random, [300, 1 << 20]),
            snapshot_bytes: pick_random_element(random, [500, 500, 10_000, 1 << 20]),
        }
    }
}

impl SiteScenario {
    pub fn build_policy(&self) -> String {
        let fence = if self.has_fencing { r#"["/sbin/power-off"]"# } else { "[]" };
        let preempt = match self.preempt_modes {
            [] => String::new(),
            modes => format!(r#", preempt = {{ queues = ["grid", "local"], by = {modes:?} }}"#),
        };
        let lending = self.lending.build_policy();
        format!(
            r#"
            default_queue = "grid"
            users.map = [{{ from = ["*@*"], to = "{{name}}" }}]
            filesystems.home = "/home"
            queues.grid.kind = "global"
            queues.restricted.kind = "global"
            queues.local.kind = "local"
            queues.urgent = {{ priority = 1{preempt} }}
            queues.admin.kind = "admin"
            jobs.defaults = {{ walltime = "1m", mem = "{DEFAULT_MEM}" }}
            execution = {{ kill_grace = "{KILL_GRACE}", stage_in_timeout = "5s" }}
            recovery = {{ fence_command = {fence}, fence_after = "3s" }}
            {lending}
            "#
        )
    }
}
