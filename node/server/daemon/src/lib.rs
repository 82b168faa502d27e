//! The I/O around a site's replica: sockets, connections, keys and external commands.
//!
//! Input comes from `commands` (the local socket), `connections` (agents, peers, replicas and join
//! requests) and `kerberos` (remote commands). `engine` processes it on one thread, with one disk
//! sync per batch, and produces responses, messages on connections, and mail and fencing tasks for
//! `background`.
//!
//! Only the engine thread accesses the replica. Everything else runs on tokio and shares a
//! `Server`.

mod background;
mod ca;
mod commands;
mod config;
mod connections;
mod cron;
mod engine;
mod error;
#[cfg(test)]
mod golden_tests;
mod kerberos;
mod run;
mod services;
mod setup;
mod store_transfer;
mod streams;
mod web;

pub use config::{DEFAULT_PORT, ServerConfig, is_initialised};
pub use error::ServerError;
pub use hansa_web::WebConfig;
pub use kerberos::run_kerberos_relay;
pub use run::run_server;
pub use setup::{get_store_directory, init_site, join_as_replica, restore_backup};
