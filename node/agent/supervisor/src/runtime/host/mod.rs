//! Jobs that run as processes of the host.

pub mod command_line;
pub mod driver;
mod processes;
pub mod session;
