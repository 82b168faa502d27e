//! The implementations of `JobRuntime`, and the loops that drive their monitors.

pub mod host;
pub mod vm;
