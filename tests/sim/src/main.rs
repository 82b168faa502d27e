//! Runs a range of seeds, or traces one.

use std::io::Write;
use std::panic::catch_unwind;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use hansa_sim::{Counters, TraceCallback};

/// Runs simulated grids with seeded faults, and checks every guarantee.
#[derive(Parser)]
struct Arguments {
    /// The first seed.
    first: u64,
    /// How many seeds to run.
    #[arg(default_value_t = 1)]
    count: u64,
    /// Print every message, fault and process.
    #[arg(long)]
    trace: bool,
}

fn main() -> ExitCode {
    let Arguments { first, count, trace } = Arguments::parse();
    let (start_time, mut total, mut failed_count) = (Instant::now(), Counters::new(), 0);
    for seed in first..first.saturating_add(count) {
        let print =
            || Box::new(|line: &str| _ = writeln!(std::io::stdout(), "{line}")) as TraceCallback;
        let result = match catch_unwind(|| hansa_sim::run_seed(seed, trace.then(print))) {
            Ok(result) => result.map_err(|violation| violation.to_string()),
            Err(_) => Err("the simulator panicked".into()),
        };
        match result {
            Ok(counters) => {
                for (name, increment) in counters {
                    *total.entry(name).or_default() += increment;
                }
            }
            Err(cause) => {
                println!("seed {seed}: {cause}");
                failed_count += 1;
            }
        }
    }
    for (name, count) in &total {
        println!("{count:>10}  {name}");
    }
    println!("{failed_count} of {count} seeds failed, in {:.1?}", start_time.elapsed());
    if failed_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
