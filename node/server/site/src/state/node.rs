//! A node's replicated state, and the commands that change it.

use std::collections::BTreeMap;

use hansa_model::codec::Since;
use hansa_model::{
    AttemptId, Digest, Hardware, LaunchId, MaintenanceWindow, NodeName, NodeRole, NodeScope,
    UserId, UserName, Version,
};
use serde::{Deserialize, Serialize};

use super::{CowArc, SiteState, StateError};
use crate::record::NodeCommand;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Node {
    /// The digest of the public key of the node's agent.
    pub key: Digest,
    pub hardware: Hardware,
    pub maintenance: Option<MaintenanceWindow>,
    pub maintenance_queue: bool,
    pub drain_reason: Option<String>,
    /// `_retired_count` and `_retired_owners` counted failed launches in format version 1.
    _retired_count: u32,
    _retired_owners: Vec<UserId>,
    pub next_launch: u64,
    /// The launches that have not ended.
    pub launches: BTreeMap<LaunchId, AttemptId>,
    /// The launches that were ended without the agent's confirmation.
    pub orphaned_launches: BTreeMap<LaunchId, Option<AttemptId>>,
    /// The first launch id that is missing from the backup. Set from a restore until the agent
    /// registers.
    pub first_unknown_launch: Option<LaunchId>,
    /// Read through [`SiteState::get_node_scope`].
    #[serde(with = "Since::<2>")]
    scope: NodeScope,
    /// The digest of the secret with which the node joined, unless it joined in format version 1.
    #[serde(with = "Since::<2>")]
    pub join_token: Option<Digest>,
}

impl Node {
    /// Returns the role of a node in format version 1, which stored no roles.
    fn infer_role(&self) -> NodeRole {
        let has_registered = self.hardware != Hardware::default();
        let is_submit_host = has_registered && self.hardware.ncpus == 0;
        if is_submit_host { NodeRole::Login } else { NodeRole::Compute }
    }

    /// Returns the only account that the node serves: the one that its key is bound to, or else
    /// the one under which its unprivileged agent runs.
    pub fn get_only_user(&self) -> Option<&UserName> {
        self.scope.account.as_ref().or(self.hardware.only_user.as_ref())
    }

    /// Whether the node has CPUs, and an agent that can act as any account.
    pub fn can_run_any_user(&self) -> bool {
        self.hardware.ncpus > 0 && self.get_only_user().is_none()
    }
}

impl SiteState {
    pub fn get_node_scope(&self, node: &Node) -> NodeScope {
        if self.version == Version::FIRST {
            return NodeScope { role: node.infer_role(), account: None };
        }
        node.scope.clone()
    }

    /// Stores each node's inferred role, so that an agent cannot change it by reporting no CPUs.
    pub(super) fn store_inferred_roles(&mut self) {
        for node in self.nodes.values_mut() {
            node.scope.role = node.infer_role();
        }
    }

    pub(super) fn get_node_mut(&mut self, name: &NodeName) -> Result<&mut Node, StateError> {
        let node = self.nodes.get_mut(name).ok_or_else(|| StateError::UnknownNode(name.clone()))?;
        Ok(node)
    }

    pub(super) fn apply_node_command(
        &mut self,
        name: &NodeName,
        command: &NodeCommand,
    ) -> Result<(), StateError> {
        if let NodeCommand::Join { key } = command {
            self.nodes.entry(name.clone()).or_insert_with(|| {
                CowArc::from(Node {
                    key: *key,
                    hardware: Hardware::default(),
                    maintenance: None,
                    maintenance_queue: false,
                    drain_reason: None,
                    _retired_count: 0,
                    _retired_owners: Vec::new(),
                    next_launch: self.initial_launch_serial,
                    launches: BTreeMap::new(),
                    orphaned_launches: BTreeMap::new(),
                    first_unknown_launch: None,
                    scope: NodeScope::default(),
                    join_token: None,
                })
            });
        }
        let node = self.get_node_mut(name)?;
        match command {
            NodeCommand::Join { .. } => {}
            NodeCommand::Hardware(hardware) => node.hardware = hardware.clone(),
            NodeCommand::Maintenance(maintenance) => node.maintenance = *maintenance,
            NodeCommand::MaintenanceQueue(is_assigned) => node.maintenance_queue = *is_assigned,
            NodeCommand::Drain(reason) => node.drain_reason = reason.clone(),
            NodeCommand::RecoveryReported => node.first_unknown_launch = None,
            NodeCommand::OrphanLaunch(launch, attempt) => {
                node.orphaned_launches.insert(*launch, attempt.clone());
            }
            NodeCommand::Reconcile(launch) => _ = node.orphaned_launches.remove(launch),
            NodeCommand::Remove => {
                self.initial_launch_serial = node.next_launch.max(self.initial_launch_serial);
                self.nodes.remove(name);
                self.tokens.retain(|_, token| token.node.as_ref() != Some(name));
            }
            NodeCommand::Scope(scope) => node.scope = scope.clone(),
            NodeCommand::JoinToken(secret) => node.join_token = Some(*secret),
        }
        Ok(())
    }
}
