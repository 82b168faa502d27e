//! The operating system services that the agent daemon and the supervisor share.

pub mod account;
pub mod clock;
pub mod hardware;
pub mod hook;
pub mod journal;
pub mod launcher;
pub mod lock;
pub mod paths;
pub mod pool_cleanup;
pub mod reexec;
pub mod remove_tree;
pub mod retention;
pub mod shadow;
pub mod user_helper;
