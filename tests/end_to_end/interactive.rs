//! `qsub -I` on a pseudoterminal, including jobs that run at a peer site.

use hansa_tests::{Grid, PseudoterminalSession, TestCommand};
use nix::sys::termios::{LocalFlags, tcgetattr};

#[test]
fn remote_interactive_session_has_pseudoterminal() {
    let grid = Grid::builder().with_sites(2).with_cpus(1).without_shared_files().start_grid();
    let origin = grid.get_site(1);
    origin.wait_until_running(
        &origin.submit_job(&["-q", "local"], &grid.create_barrier("full").to_string()),
    );

    let mut terminal = PseudoterminalSession::open(
        origin.build_command("qsub", &["-I", "-S", "/bin/sh", "-W", "sandbox=PRIVATE"]),
    );
    terminal.wait_for_text("qsub: job 2.site1 ready");
    terminal.send_keys("echo $PBS_ENVIRONMENT $TERM $(stty size) $(cat $PBS_NODEFILE)\r");
    terminal.wait_for_text("PBS_INTERACTIVE vt100 30 100 site2-n1");

    terminal.send_keys(
        "sh -c 'trap \"stty size; exit\" WINCH; echo $((40+1)); while sleep 0.05; do :; done'\r",
    );
    terminal.wait_for_text("41\r\n");
    TestCommand::new("stty")
        .args(&["-F", &terminal.device_path, "rows", "30", "cols", "132"])
        .expect_success();
    terminal.wait_for_text("30 132");

    terminal.send_keys("sh -c 'echo $((40+2)); exec sleep 600'\r");
    terminal.wait_for_text("42\r\n");
    terminal.send_keys("\x03");
    terminal.wait_for_text("^C");
    terminal.send_keys("echo code $?; exit 5\r");
    terminal.wait_for_text("code 130");
    terminal.wait_for_text("qsub: job 2.site1 completed");
    assert_eq!(terminal.wait_for_exit_code(), Some(5));
    assert!(tcgetattr(&terminal.master).unwrap().local_flags.contains(LocalFlags::ICANON));
    assert_eq!(origin.wait_for_completion("2").exit_status, Some(5));
    assert!(
        origin
            .build_hansa_command(&["logs", "2"])
            .expect_failure()
            .contains("its output is not kept")
    );
}

#[test]
fn interactive_session_ends_when_qsub_exits() {
    let grid = Grid::builder().with_cpus(1).start_grid();
    let site = grid.get_site(1);
    let mut running_session =
        PseudoterminalSession::open(site.build_command("qsub", &["-I", "-S", "/bin/sh"]));
    running_session.wait_for_text("ready");

    let mut queued_session = PseudoterminalSession::open(site.build_command("qsub", &["-I"]));
    queued_session.wait_for_text("qsub: waiting for job 2.site1 to start");
    queued_session.send_keys("\x03");
    assert_ne!(queued_session.wait_for_exit_code(), Some(0));
    assert_eq!(site.wait_for_completion("2").exit_status, None);

    running_session.send_keys("echo $((40+2))\r");
    running_session.wait_for_text("42");
    drop(running_session);
    assert_ne!(site.wait_for_completion("1").exit_status, Some(0));
}

#[test]
fn interactive_shell_exits_at_end_of_redirected_input() {
    let grid = Grid::builder().start_grid();
    // Each of the script's readers must receive its own end-of-file.
    let script = "#!/bin/sh\nread line; echo \"got $line\"; cat; cat";
    let shell = grid.get_site(1).write_file("shell", script);
    let output = grid
        .get_site(1)
        .build_command("qsub", &["-I", "-S", &shell])
        .stdin("this\n")
        .expect_success();
    assert!(output.contains("got this"), "{output}");
}
