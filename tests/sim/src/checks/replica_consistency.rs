//! Checks that all replicas of a site converge to the same state and history.

use crate::server::SimulatedServer;
use crate::simulator::Simulator;

/// Describes two replicas that differ, if any.
pub(crate) fn find_divergent_replicas(simulator: &Simulator) -> Option<String> {
    let get_content = |server: &SimulatedServer| {
        let replica = server.replica.as_ref()?;
        Some((
            replica.get_applied_index(),
            replica.get_site().take_snapshot().to_bytes(),
            replica.get_storage().get_history(),
        ))
    };
    simulator.list_surviving_sites().into_iter().find_map(|site| {
        let (first, others) =
            simulator.servers[simulator.sites[site].servers.clone()].split_first()?;
        let expected = get_content(first);
        let divergent = others.iter().find(|other| get_content(other) != expected)?;
        Some(format!("{} differs from {}", divergent.name, first.name))
    })
}
