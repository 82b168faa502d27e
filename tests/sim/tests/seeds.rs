//! Runs a small set of seeds. `docs/testing.md` describes how to run thousands.

use std::cell::RefCell;
use std::rc::Rc;
use std::thread;

#[test]
fn first_30_seeds_satisfy_all_guarantees() {
    let mut total = hansa_sim::Counters::new();
    let threads: Vec<_> =
        (0..30).map(|seed| thread::spawn(move || hansa_sim::run_seed(seed, None))).collect();
    for (seed, thread) in threads.into_iter().enumerate() {
        let result = thread.join().unwrap_or_else(|_| panic!("seed {seed} panicked"));
        let counters = result.unwrap_or_else(|violation| panic!("seed {seed}: {violation}"));
        for (name, count) in counters {
            *total.entry(name).or_default() += count;
        }
    }
    // A grid that never runs a job remotely would pass without testing the protocol.
    assert!(total["remote runs"] * 5 > total["local runs"], "{total:?}");
    assert!(total["suspensions"] > 0 && total["checkpoints"] > 0, "{total:?}");
    for event in [
        "grants between versions",
        "processes upgraded",
        "runs that need the current version",
        "results staged out",
        "resubmits",
        "consent withdrawals",
        "exclusive runs under lending limits",
        "launches on faulty nodes",
    ] {
        assert!(total.contains_key(event), "no {event} in {total:?}");
    }
}

#[test]
fn same_seed_produces_identical_trace() {
    let run_with_trace = |seed| {
        let lines = Rc::new(RefCell::new(Vec::new()));
        let recorded_lines = lines.clone();
        let trace = Box::new(move |line: &str| recorded_lines.borrow_mut().push(line.to_owned()));
        (hansa_sim::run_seed(seed, Some(trace)), lines.take())
    };
    let first = run_with_trace(1);
    assert!(first.1.len() > 1000);
    assert!(first == run_with_trace(1));
}
