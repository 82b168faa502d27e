//! A large stage-in to a site without shared files, across a network partition and restarts of both
//! sites.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use hansa_system_tests::{Deployment, Site, SiteConfig, read_setting, wait_while_progressing};
use hansa_tests::json::{JobState, PeerConnectionState};

#[test]
#[ignore = "needs tests/system/run"]
fn interrupted_stage_in_resumes_from_last_offset() {
    let size_mib: u64 = read_setting("HANSA_STAGE_MIB", 1024);
    let mut deployment = Deployment::default();
    let origin = deployment.add_site(&SiteConfig::new("home", &[0]));
    let executor = deployment.add_site(&SiteConfig::new("away", &[1]));
    executor.pair_with(&origin);
    let source = deployment.get_work_directory().join("input");
    write_random_file(&source, size_mib);

    // The hosts share a disk, so the job can compare its copy with the source.
    let script =
        format!("#!/bin/sh\ntest ! copy -ef {source:?} && cmp copy {source:?} && echo same");
    let stage_in = format!("stagein=copy@home:{}", source.display());
    let id = origin
        .build_qsub_command(&["-W", "sandbox=PRIVATE", "-W", &stage_in], &script)
        .expect_success();
    let id = id.trim();

    // The bytes received on the node's interface measure how much data was retransmitted.
    let get_received_percent =
        || executor.agents[0].host.read_received_bytes() * 100 / (size_mib << 20);
    let wait_for_percent = |threshold: u64| {
        wait_while_progressing(
            &format!("{threshold}% of the file is received"),
            get_received_percent,
            || get_received_percent() >= threshold,
        );
        assert!(
            get_received_percent() < 100,
            "the transfer completed before the fault was injected: increase HANSA_STAGE_MIB"
        );
    };

    wait_for_percent(25);
    let progress = hansa_tests::wait_for_value("the origin reports transfer progress", || {
        origin.get_job(id).transfer
    });
    assert_eq!(progress.total_bytes, size_mib << 20);
    for host in executor.iter_hosts() {
        host.block_inbound_from(origin.iter_hosts());
    }
    for host in origin.iter_hosts() {
        host.block_inbound_from(executor.iter_hosts());
    }
    origin.wait_for_peer_state(&executor, PeerConnectionState::Unreachable);
    executor.wait_for_peer_state(&origin, PeerConnectionState::Unreachable);
    for host in origin.iter_hosts().chain(executor.iter_hosts()) {
        host.unblock_inbound();
    }

    wait_for_percent(get_received_percent().max(45) + 5);
    restart_site(&executor);
    wait_for_percent(get_received_percent().max(70) + 5);
    restart_site(&origin);

    wait_while_progressing("the job ends", get_received_percent, || {
        origin.get_job(id).state == JobState::Finished
    });
    let job = origin.get_job(id);
    let result = (job.exit_status, job.run_count, job.exec_site.as_deref());
    assert_eq!(result, (Some(0), 1, Some("away")), "{job:#?}");
    assert_eq!(std::fs::read_to_string(&job.stdout).unwrap(), "same\n");
    println!("{}% of {size_mib} MiB reached the node, headers included", get_received_percent());
    // One retransmission from offset 0 would raise the received percentage to at least 125%.
    assert!(get_received_percent() < 120);
}

fn restart_site(site: &Site) {
    for process in site.iter_processes() {
        process.kill_process();
    }
    for process in site.iter_processes() {
        process.start_process();
    }
}

/// Writes `size_mib` random blocks of 1 MiB. All blocks differ, so a block at the wrong offset is
/// detected.
fn write_random_file(path: &Path, size_mib: u64) {
    let (mut file, mut block) =
        (File::create(path).expect("failed to create the source file"), vec![0; 1 << 20]);
    fastrand::fill(&mut block);
    for _ in 0..size_mib {
        block.rotate_left(7);
        file.write_all(&block).expect("failed to write the source file");
    }
}
