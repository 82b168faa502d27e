//! Runs proptest with a fixed seed and no failure-persistence files, so every run tests the same cases.

use std::cell::RefCell;

pub use proptest::prelude::{Strategy, any, prop};
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Calls `test` with `case_count` values of `strategy`. If it panics, reports the shrunk input.
#[track_caller]
pub fn check_property<S: Strategy>(case_count: u32, strategy: S, test: impl FnMut(S::Value)) {
    let config = Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let test = RefCell::new(test);
    let result = TestRunner::new(config).run(&strategy, |value| {
        test.borrow_mut()(value);
        Ok(())
    });
    if let Err(error) = result {
        panic!("{error}");
    }
}
