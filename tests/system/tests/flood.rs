//! A user who submits at the maximum rate does not starve another user.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use hansa_system_tests::{Account, Deployment, SiteConfig, wait_while_progressing};
use hansa_tests::json::{Job, JobState};
use hansa_tests::wait_until;

const FLOOD_THREAD_COUNT: usize = 16;
/// Number of jobs submitted before the other user starts: several minutes of work for the site's
/// two CPUs.
const INITIAL_BACKLOG_SIZE: u32 = 1000;
const MAX_SUBMITS: u32 = 100_000;

#[test]
#[ignore = "needs tests/system/run"]
fn submit_flood_does_not_starve_other_users() {
    let (flooder, other_user) = (Account::new("flood"), Account::new("calm"));
    let mut deployment = Deployment::default();
    let policy = "default_queue = 'local'\nqueues.local.kind = 'local'".into();
    let site = deployment.add_site(&SiteConfig { policy, ..SiteConfig::new("site", &[2]) });
    let submit_count = AtomicU32::new(0);
    let get_submit_count = || submit_count.load(Ordering::Relaxed);

    let run_other_user_jobs = || {
        wait_while_progressing(
            "the initial backlog is submitted",
            || get_submit_count().into(),
            || get_submit_count() > INITIAL_BACKLOG_SIZE,
        );
        for _ in 0..5 {
            let start_time = Instant::now();
            let id =
                site.build_qsub_command_as(&other_user, &[], "#!/bin/sh\nid -un").expect_success();
            let (id, submit_latency) = (id.trim(), start_time.elapsed());
            wait_until("the other user's job ends", || {
                site.get_job(id).state == JobState::Finished
            });
            println!(
                "submit latency {submit_latency:.0?}, turnaround time {:.1?}",
                start_time.elapsed()
            );
            assert_eq!(
                std::fs::read_to_string(site.get_job(id).stdout).unwrap().trim(),
                other_user.name
            );
        }
    };
    thread::scope(|scope| {
        let other_user_thread = scope.spawn(run_other_user_jobs);
        thread::scope(|scope| {
            for _ in 0..FLOOD_THREAD_COUNT {
                scope.spawn(|| {
                    while !other_user_thread.is_finished() && get_submit_count() < MAX_SUBMITS {
                        site.build_qsub_command_as(
                            &flooder,
                            &["-joe", "-o/dev/null"],
                            "#!/bin/sh\nsleep 1",
                        )
                        .expect_success();
                        submit_count.fetch_add(1, Ordering::Relaxed);
                    }
                });
            }
        });
    });

    let finished_jobs =
        site.list_items::<Job>(&["jobs", "--state", "finished", "--user", &flooder.name]);
    let finished_count = finished_jobs.unwrap().len();
    println!("{finished_count} of the flood's {} jobs ran meanwhile", get_submit_count());
    assert!(
        finished_count < INITIAL_BACKLOG_SIZE as usize / 2,
        "the other user's jobs waited until half of INITIAL_BACKLOG_SIZE had finished"
    );
}
