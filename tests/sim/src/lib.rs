//! A deterministic simulator of whole grids, with a virtual clock, network and disk.
//!
//! Sites, Raft and the agent state machines are production code. Connections, disks, supervisors,
//! users and operators are simulated. One seed determines the grid, the workload and the faults,
//! and replays exactly. The checks compare the sites' actions and reports with the oracle's record
//! of what happened.

/// Appends a line to the trace, if tracing is enabled.
macro_rules! trace {
    ($simulator:expr, $($line:tt)*) => {
        if $simulator.trace.is_some() {
            let line = format!("{:>8.3} {}", $simulator.now.0 as f64 / 1000.0, format_args!($($line)*));
            $simulator.trace.iter_mut().for_each(|trace| trace(&line));
        }
    };
}

mod checks;
mod consent;
mod disk;
mod faults;
mod files;
mod lending;
#[cfg(test)]
mod mutation_tests;
mod network;
mod node;
mod oracle;
mod recovery_phase;
#[cfg(test)]
mod replication_tests;
mod requests;
mod scenario;
mod server;
mod simulator;
mod sites;
mod supervisor;
mod transfers;
mod upgrades;
mod workload;

use std::collections::BTreeMap;

pub use checks::{Guarantee, Violation};

use crate::scenario::Scenario;
use crate::simulator::Simulator;

/// Event counts by name, which show that a run exercised the system.
pub type Counters = BTreeMap<&'static str, u64>;

/// A callback that receives each trace line.
pub type TraceCallback = Box<dyn FnMut(&str)>;

/// Runs one seed: the fault phase, the recovery phase and the final checks.
pub fn run_seed(seed: u64, trace: Option<TraceCallback>) -> Result<Counters, Violation> {
    let mut random = fastrand::Rng::with_seed(seed);
    run_scenario(Scenario::generate_random(&mut random), random, trace)
}

fn run_scenario(
    scenario: Scenario,
    random: fastrand::Rng,
    trace: Option<TraceCallback>,
) -> Result<Counters, Violation> {
    let mut simulator = Simulator::new(scenario, random, trace);
    simulator.set_up_grid()?;
    simulator.run_fault_phase()?;
    simulator.run_recovery_phase()?;
    Ok(simulator.counters)
}
