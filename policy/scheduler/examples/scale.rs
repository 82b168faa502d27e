//! Benchmarks the scheduler in isolation at its maximum design scale.
//!
//! `cargo run --profile dist -p hansa-scheduler --example scale`

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hansa_model::policy::{Policy, PolicySource};
use hansa_model::{
    ByteSize, Chunk, DurationMs, EquivalenceClass, FileAccess, Hardware, JobNumber,
    ResourceRequest, TimestampMs, UserId,
};
use hansa_scheduler::{DecayedUsage, MappedClass, NodeInfo, Scheduler};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn create_scheduler(backfill: &str, node_count: u32) -> Result<Scheduler> {
    let text = format!("scheduling.backfill = '{backfill}'\n[queues.batch]");
    let policy = Policy::parse(&PolicySource::from(text.as_str()))?;
    let mut scheduler = Scheduler::new("site".parse()?, Arc::new(policy));
    for node in 0..node_count {
        let hardware =
            Hardware { ncpus: 32, mem: ByteSize::from_mib(128 << 10), ..Hardware::default() };
        let info = NodeInfo { hardware, is_available: true, ..NodeInfo::default() };
        scheduler.set_node(format!("n{node}").parse()?, info);
    }
    Ok(scheduler)
}

/// Generates a job class. One in ten spans up to 64 entire nodes; the others use part of one node.
fn generate_class(random: &mut fastrand::Rng) -> Result<MappedClass> {
    let (count, ncpus) = match random.u8(..10) {
        0 => (random.u32(2..=64), 32),
        _ => (1, 1 << random.u32(..6)),
    };
    let mem = ByteSize::from_mib(u64::from(ncpus) * random.u64(512..=4096));
    let request = ResourceRequest {
        chunks: vec![Chunk { count, ncpus, mem, ..Chunk::default() }],
        walltime: DurationMs::from_secs(random.u64(600..86_400)),
        ..ResourceRequest::default()
    };
    let owner = UserId { name: format!("u{}", random.u32(..2000)).parse()?, site: "site".parse()? };
    let (account, queue, file_access) =
        (owner.name.clone(), "batch".parse()?, FileAccess::OriginOnly);
    let (group, project) = (None, None);
    let class = EquivalenceClass {
        owner,
        group,
        project,
        queue,
        priority: 0,
        request,
        file_access,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    };
    Ok(MappedClass { id: class.compute_id(), class: Arc::new(class), account })
}

/// Fills the queue, then times the scheduling cycle that follows each job's exit.
fn measure_cycles(
    backfill: &str,
    node_count: u32,
    job_count: u64,
    class_count: usize,
    event_count: usize,
) -> Result<()> {
    let (mut scheduler, mut decayed_usage) =
        (create_scheduler(backfill, node_count)?, DecayedUsage::default());
    let mut random = fastrand::Rng::with_seed(1);
    let mapped_classes =
        (0..class_count).map(|_| generate_class(&mut random)).collect::<Result<Vec<_>>>()?;
    for number in 0..job_count {
        let mapped_class = &mapped_classes[number as usize % class_count];
        scheduler.set_pending_job(mapped_class, JobNumber(number), TimestampMs(number as i64), 1);
    }
    let (mut now, mut running, mut cycle_durations) =
        (TimestampMs(job_count as i64), BTreeMap::new(), Vec::new());
    for _ in 0..=event_count {
        let started_at = Instant::now();
        let result = scheduler.run_cycle(now, &decayed_usage);
        cycle_durations.push(started_at.elapsed());
        for start in result.starts {
            let runtime = DurationMs(random.u64(1..=start.mapped_class.class.request.walltime.0));
            running.insert((now + runtime, start.allocation), (start, runtime));
        }
        let Some(((end, allocation), (start, runtime))) = running.pop_first() else { break };
        now = end;
        decayed_usage.record_charge(
            &scheduler.compute_usage_charge(&start.mapped_class.class, &start.placement, runtime),
            now,
        );
        scheduler.release_allocation(allocation, Some(runtime));
    }
    let first_duration = cycle_durations.remove(0);
    cycle_durations.sort();
    let get_percentile = |percent: usize| -> Duration {
        cycle_durations[(cycle_durations.len() - 1) * percent / 100]
    };
    println!(
        "{backfill}, {job_count} jobs of {class_count} classes on {node_count} nodes: the first cycle {first_duration:.1?}; \
         after a job's end, median {:.1?}, 99th percentile {:.1?}",
        get_percentile(50),
        get_percentile(99),
    );
    Ok(())
}

fn main() -> Result<()> {
    measure_cycles("easy", 10_000, 1_000_000, 5000, 1000)?;
    measure_cycles("conservative", 1000, 10_000, 5000, 5)
}
