//! Tests of an executor's checks on a remote job before claiming it.

use crate::{build_class, build_source, create_verifier};

const POLICY: &str = "
    [[users.map]]
    from = '*@there'
    to = '{name}'
    [queues]
    grid = { kind = 'global', users = ['*', '!bob', '!eve@there'], max.walltime = '2h', cut_walltime = true }
    staff = { kind = 'global', users = ['group:staff'] }
    leaving.kind = 'draining'
    admin.kind = 'admin'
    local = {}
    [projects.closed]
    users = ['ann']
    [parallel_environments.mpi]
    slots_per_node = 4
";

#[test]
fn remote_job_must_satisfy_executor_rules_unmodified() {
    let verifier = create_verifier(POLICY);
    for (owner, options, expected_error) in [
        ("alice@there", "", None),
        ("alice@there", "P=theirs pe=theirs brno=True", None),
        ("ann@there", "P=closed pe=mpi count=8", None),
        ("alice@there", "walltime=3h", Some("allows at most 02:00:00")),
        ("alice@there", "P=closed", Some("not in project closed")),
        ("alice@there", "pe=mpi count=6", Some("a multiple of 4")),
        ("alice@there", "q=staff group=staff", Some("closed")),
        ("alice@there", "q=leaving", Some("draining")),
        ("alice@there", "q=admin", Some("not global")),
        ("alice@there", "q=local", Some("not global")),
        ("alice@there", "q=R1", Some("Unknown queue")),
        ("alice@there", "walltime=0", Some("no walltime")),
        ("alice@there", "mem=0", Some("no memory")),
        ("bob@there", "", Some("closed")),
        ("eve@there", "", Some("closed")),
        ("root@there", "", Some("no rule maps")),
        ("alice@afar", "", Some("no rule maps")),
    ] {
        match (verifier.check_remote_job(&build_class(owner, options)), expected_error) {
            (Ok(()), None) => {}
            (Err(cause), Some(expected)) if cause.to_string().contains(expected) => {}
            (result, _) => panic!("{owner} {options}: {result:?}"),
        }
    }
}

#[test]
fn script_can_reject_but_not_modify_remote_job() {
    let script = "function verify(job)
        assert(job.guest and job.site == 'there' and job.name == nil)
        if job.ncpus > 4 then reject('guests get 4 CPUs') end
        job.walltime = math.min(job.walltime, 3600)
        job.priority = -5
    end";
    let verifier = create_verifier(build_source(
        &format!("{POLICY}[scripts]\nverifier = 'v'"),
        &[("v", script)],
    ));
    let check_job = |options| verifier.check_remote_job(&build_class("alice@there", options));
    assert_eq!(check_job(""), Ok(()));
    assert_eq!(check_job("ncpus=5").unwrap_err().to_string(), "guests get 4 CPUs");
    assert!(
        check_job("walltime=2h")
            .unwrap_err()
            .to_string()
            .contains("would set walltime to 01:00:00")
    );
}
