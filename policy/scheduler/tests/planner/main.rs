//! Tests of the scheduler's public API: scenario tests and seeded property tests.

mod charges;
mod harness;
mod lending;
mod order;
mod placement;
mod preemption;
mod properties;
mod time;
