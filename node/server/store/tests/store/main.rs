//! Tests of a single replica on a real directory.
#![allow(clippy::unwrap_used)]

mod backups;
mod corruption;
mod fixture;
mod history;
mod single_replica;
mod versions;
