//! Benchmarks the rules and scripts of the example policies. Run it with `--profile dist`.

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use hansa_model::{Caller, DurationMs, EquivalenceClass, FileAccess, JobSpec, TimestampMs, UserId};
use hansa_scheduler::PluginJob;
use hansa_verifier::Verifier;

fn main() -> Result<(), Box<dyn Error>> {
    let caller = Caller::new("alice".parse()?, vec!["staff".parse()?]);
    let measure_submit = |label, verifier: &Verifier, spec: &JobSpec| {
        print_median_duration(label, || {
            assert!(black_box(verifier.verify_job(&caller, &mut spec.clone())).is_ok())
        });
    };

    let mut parallel_job = JobSpec { project: Some("quanah".parse()?), ..JobSpec::default() };
    parallel_job.request.chunks[0].count = 720;
    parallel_job.request.parallel_environment = Some("mpi".into());
    measure_submit(
        "quanah.toml, four corrections",
        &load_example_verifier("quanah.toml", "")?,
        &parallel_job,
    );

    let (default_job, scripted_verifier) =
        (JobSpec::default(), load_example_verifier("site.toml", "")?);
    measure_submit(
        "site.toml, routing only",
        &load_example_verifier("site.toml", "verifier =")?,
        &default_job,
    );
    measure_submit("site.toml, routing and verify.luau", &scripted_verifier, &default_job);

    let class = EquivalenceClass {
        owner: UserId { name: caller.name.clone(), site: "here".parse()? },
        group: None,
        project: None,
        queue: "grid".parse()?,
        priority: 0,
        request: default_job.request,
        file_access: FileAccess::Any,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    };
    let job = PluginJob {
        class: &class,
        account: &caller.name,
        is_remote: false,
        wait_time: DurationMs::ZERO,
        pending_count: 1,
        priority: 0.0,
        expected_runtime: DurationMs::ZERO,
        running_jobs: 0,
        running_cpus: 0,
        usage_hours: 1.0,
    };
    let mut plugin =
        scripted_verifier.create_scheduler_plugin().ok_or("site.toml has no scheduling script")?;
    print_median_duration("past-usage.luau, one priority", || {
        assert!(matches!(plugin.begin_cycle(TimestampMs(0)), Ok(true)));
        assert!(matches!(plugin.compute_priority(&job), Ok(Some(-1.0))));
    });
    Ok(())
}

/// Loads the example policy `name`, commenting out the line that starts with `disabled_prefix`.
fn load_example_verifier(name: &str, disabled_prefix: &str) -> Result<Verifier, Box<dyn Error>> {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/examples");
    let mut source = hansa_verifier::load_policy(&examples.join(name))?;
    if !disabled_prefix.is_empty() {
        source.text = source.text.replace(disabled_prefix, "#");
    }
    Ok(Verifier::new("here".parse()?, &source)?)
}

/// Prints the median duration over batches, which is least sensitive to host load.
fn print_median_duration(label: &str, mut operation: impl FnMut()) {
    const BATCH_SIZE: u32 = 20;
    let measure_batch = |_| {
        let start = Instant::now();
        for _ in 0..BATCH_SIZE {
            operation();
        }
        start.elapsed() / BATCH_SIZE
    };
    let mut durations: Vec<Duration> = (0..2001).map(measure_batch).collect();
    durations.sort();
    println!("{label:40}{:>10.1?}", durations[durations.len() / 2]);
}
