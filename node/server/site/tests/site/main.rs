//! Tests of in-memory sites, which can inject messages that a well-behaved peer would not send.

#![cfg(test)]

mod caller_scope;
mod consent;
mod dependencies;
mod disabled_owners;
mod failures;
mod gossip;
mod grid;
mod lending;
mod multi_node;
mod peer_authorization;
mod pool_accounts;
mod queries;
mod quotas;
mod versions;
