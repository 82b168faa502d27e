//! End-to-end tests. They are a test target of the `hansa` package, so Cargo builds its binaries first.

#![cfg(test)]

mod backfill_and_maintenance;
mod commit;
mod crashes;
mod demo;
mod execution;
mod failure_isolation;
mod federation;
mod files;
mod hansa_cli;
mod hooks;
mod input_validation;
mod interactive;
mod interfaces;
mod jobs;
mod pbs;
mod policy;
mod preemption;
mod recovery;
mod replicas;
mod scheduler_scripts;
mod scheduling;
mod stored_sites;
mod verifier;
mod virtual_machines;
mod web;
