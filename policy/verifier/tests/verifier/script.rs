//! Tests of the site's verifier script and its sandbox.

use hansa_model::{JobSpec, RequestError, codec};
use hansa_verifier::Verifier;

use crate::{
    assert_verify_results, build_source, create_verifier, format_verify_result, parse_caller,
    parse_job,
};

const POLICY: &str = "
    default_queue = 'q'
    scripts = { verifier = 'v.luau', max_memory = '2mb' }
    resources.fast.kind = 'boolean'
    queues = { q.max.walltime = '48h', other = {}, admin.kind = 'admin' }
";

fn create_scripted_verifier(body: &str) -> Verifier {
    create_verifier(build_source(
        POLICY,
        &[("v.luau", &format!("function verify(job)\n{body}\nend"))],
    ))
}

#[test]
fn script_receives_job_with_defaults_and_can_modify_it() {
    let verifier = create_scripted_verifier(
        "assert(job.user == 'alice' and job.site == 'here' and job.groups[1] == 'staff')
        assert(job.queue == 'q' and job.project == nil and job.mem == job.chunks[1].count * 400 * 2^20)
        if job.ncpus > 8 then reject(`{job.ncpus} is too many`, 'too-wide') end
        if job.ncpus == 2 then
            job.queue = 'other'
            job.walltime //= 2
            job.chunks[1].resources.fast = true
            table.insert(job.chunks, { count = 1, ncpus = 3 })
        end
        if job.ncpus == 3 then note('odd\\nnumber') end",
    );
    assert_verify_results(
        &verifier,
        &[
            ("", "q 24:00:00 1:ncpus=1:mem=400mb"),
            ("count=9", "too-wide: Job rejected: 9 is too many"),
            (
                "ncpus=2",
                "other 12:00:00 1:ncpus=2:mem=400mb:fast=True+1:ncpus=3:mem=400mb [script] [script] [script]",
            ),
        ],
    );
    let corrections =
        verifier.verify_job(&parse_caller("alice staff"), &mut parse_job("ncpus=3")).unwrap();
    assert_eq!(corrections.last().unwrap().message, "odd number");
}

#[test]
fn script_changes_are_revalidated() {
    for (body, reason) in [
        ("job.queue = 'admin'", "queue-denied:"),
        ("job.walltime = 49 * 3600", "walltime:"),
        ("job.resources.colour = 'red'", "resource-unknown:"),
        ("job.chunks = {}", "script-broken:"),
        ("job.account = 'a\\nb'", "script-broken:"),
    ] {
        assert_verify_results(&create_scripted_verifier(body), &[("", reason)]);
    }
}

#[test]
fn script_error_rejects_job_without_affecting_next_job() {
    for (body, cause) in [
        ("local x = job.nothing.here", "v.luau:2: attempt to index nil"),
        ("error({})", "v.luau"),
        ("while true do end", "more than 100000 steps"),
        ("pcall(function() while true do end end)", "more than 100000 steps"),
        ("string.find(string.rep('a', 99), string.rep('a*', 9) .. 'b')", "more than 100000 steps"),
        ("local function f() return 1 + f() end f()", "v.luau"),
        (
            "items = {} while true do table.insert(items, string.rep('x', 9999) .. #items) end",
            "more than 2mb",
        ),
        ("return false", "call reject"),
        ("job.waltime = 5", "unknown field `waltime`"),
        ("job.walltime = 1.5", "job.walltime: invalid type"),
        ("job.chunks[1].resources.x = job", "job.chunks"),
        ("job.user = 'root'", "job.user cannot be changed"),
        ("job.ncpus = 1", "a sum over job.chunks"),
        ("reject('no', 'a long sentence')", "a short name"),
        ("string.rep = nil", "readonly"),
    ] {
        let verifier = create_scripted_verifier(&format!("if job.ncpus == 2 then {body} end"));
        let result = format_verify_result(&verifier, "alice", "ncpus=2");
        let expected_prefix = "script-broken: Job rejected: the site's verifier failed: v.luau";
        assert!(result.starts_with(expected_prefix) && result.contains(cause), "{body}\n{result}");
        assert_verify_results(&verifier, &[("", "q 24:00:00 1:ncpus=1:mem=400mb")]);
    }
}

#[test]
fn garbage_from_earlier_calls_does_not_exceed_memory_limit() {
    let verifier = create_scripted_verifier(
        "kept = kept or string.rep('x', 1e6)\nlocal _ = string.rep(job.user, 2e3)",
    );
    for _ in 0..500 {
        assert_verify_results(&verifier, &[("", "q 24:00:00 1:ncpus=1:mem=400mb")]);
    }
}

#[test]
fn slow_built_in_calls_exceed_cpu_time_limit() {
    let verifier = create_scripted_verifier(
        "local big = table.create(5e4, 1) while true do table.find(big, 2) end",
    );
    assert!(
        format_verify_result(&verifier, "alice", "")
            .contains("v.luau: the script ran for more than 2s")
    );
}

#[test]
fn sandbox_exposes_no_io_or_code_loading_globals() {
    let verifier = create_scripted_verifier(
        "for _, name in { 'io', 'os', 'debug', 'require', 'loadstring', 'load', 'dofile', 'getfenv' } do
            assert(_G[name] == nil, name)
        end
        assert(math.random == nil and _G.string ~= nil)",
    );
    assert_verify_results(&verifier, &[("", "q 24:00:00 1:ncpus=1:mem=400mb")]);
}

#[test]
fn broken_script_does_not_prevent_restart() {
    let verifier = Verifier::from_accepted_policy(
        "here".parse().unwrap(),
        &build_source(POLICY, &[("v.luau", "error('x')")]),
    );
    assert_verify_results(&verifier.unwrap(), &[("", "script-broken:")]);
}

#[test]
fn client_script_returns_result_over_pipe() {
    let script = tempfile::NamedTempFile::new().unwrap();
    let text =
        "function verify(job) if job.ncpus > 1 then reject('no') end job.project = 'mine' end";
    std::fs::write(&script, text).unwrap();
    let run_script = |options| -> Result<(JobSpec, Vec<String>), RequestError> {
        let (request, mut response) =
            (codec::encode(&(parse_caller("alice"), parse_job(options))), Vec::new());
        hansa_verifier::serve_client_script(script.path(), request.as_slice(), &mut response)
            .unwrap();
        codec::decode(&response).unwrap()
    };
    assert_eq!(
        run_script(""),
        Ok((parse_job("P=mine"), vec!["your verifier sets project to mine".into()]))
    );
    assert_eq!(run_script("ncpus=2"), Err(RequestError::Rejected("no".into())));
}
