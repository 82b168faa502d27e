//! Tests that an invalid policy file is rejected with its line number and cause.

use std::fs;

use hansa_model::limits::MAX_POLICY_BYTES;
use hansa_model::policy::{Policy, TemplateOptions, render_template};

use crate::{build_source, get_policy_error, load_example};

#[test]
fn policy_errors_report_line_and_cause() {
    for (text, line, cause) in [
        ("\n[queue.a]", 2, "unknown key \"queue\"; did you mean \"queues\"?"),
        ("[queues.a]\n\nmax.waltime = '1h'", 3, "did you mean \"walltime\"?"),
        ("[queues.a]\nmax_walltime = '1h'", 2, "did you mean \"max.walltime\"?"),
        ("[queues.a]\nKind = 'local'", 2, "did you mean \"kind\"?"),
        ("[queues.a]\nkind = 'globl'", 2, "unknown value \"globl\"; did you mean \"global\"?"),
        ("[recovery]\nzzz = 1", 2, "use one of: fence_command, "),
        ("[queues.a]\nmax.walltime = 'soon'", 2, "not a valid duration"),
        ("[queues.a]\n[queues.a]", 2, "duplicate key"),
        ("\ndefault_queue = 'gird'\n[queues.grid]", 2, "no queue \"gird\"; did you mean \"grid\"?"),
        ("[queues.a]\nmin.ncpus = 4\nmax.ncpus = 2", 2, "queues.a.min.ncpus: the value is above"),
        ("[jobs]\nmax.walltime = '1h'\ndefaults.walltime = '2h'", 3, "above max.walltime"),
        ("[jobs]\ndefaults.mem = 400", 2, "write a unit"),
        ("[history]\nkeep = 30", 2, "weeks, days, hours or seconds"),
        ("[history]\nkeep = '6m'", 2, "weeks, days, hours or seconds"),
        ("[jobs]\ncut_walltime = true", 2, "max.walltime must be set"),
        ("[jobs]\nmax.resources.arch = 2", 2, "not a counted resource"),
        ("[jobs]\ndefaults.resources.colour = 'red'", 2, "Unknown resource"),
        ("\n[queues.a]\nkind = 'routing'", 2, "needs at least one target"),
        ("[queues.a]\nkind = 'routing'\nroute_to = ['a']", 3, "is a routing queue"),
        ("[queues.a]\ngrid_limit.jobs = 3", 2, "only a global queue"),
        ("\n[queues.R7]", 2, "a reservation"),
        ("[queues.a]\nusers = ['!bob']", 2, "allows no user"),
        ("[queues.a]\nprojects = ['x']", 2, "no project \"x\""),
        ("[filesystems]\nhome = 'home'", 2, "not an absolute path"),
        ("[users]\nsingle_user = 'a'\noperators = ['b']", 3, "no effect"),
        (
            "[[users.map]]\nfrom = 'a@b'\nto = 'a'\n[[users.map]]\nfrom = '*@b'\nto = 'root'",
            6,
            "system account",
        ),
        ("[[users.map]]\nfrom = 'root@b'\nto = '{name}'", 3, "system account"),
        ("[[users.map]]\nfrom = '*'\nto = 'guest'", 2, "USER@SITE"),
        ("[[users.map]]\nfrom = '*@b'\nto = '{user}'", 3, "not a valid user name"),
        ("[[users.map]]\nfrom = '*@b'", 2, "either to or pool"),
        ("[[users.map]]\nfrom = '*@b'\nto = 'a'\npool = ['b']", 2, "either to or pool"),
        ("[[users.map]]\nfrom = '*@b'\npool = []", 3, "at least one account"),
        ("[[users.map]]\nfrom = '*@b'\npool = ['root']", 3, "system account"),
        ("[[users.map]]\nfrom = '*@b'\npool = ['g[9-1]']", 3, "ascending range"),
        ("[[users.map]]\nfrom = '*@b'\npool = ['g[1-4000000000]']", 3, "at most 10000"),
        ("[[users.map]]\nfrom = '*@b'\npool = ['g[01-10]', 'g07']", 3, "g07 is listed twice"),
        (
            "[users]\noperators = 'g2'\nmap = [{ from = '*@b', pool = ['g[1-3]'] }]",
            3,
            "an operator",
        ),
        ("[users]\nmonitors = 'g2'\nmap = [{ from = '*@b', pool = ['g[1-3]'] }]", 3, "a monitor"),
        (
            "users.map = [{ from = '*@b', pool = ['g'] }, { from = '*@c', to = 'g' }]",
            1,
            "another rule",
        ),
        (
            "users.map = [{ from = '*@b', pool = ['g'] }, { from = '*@c', pool = ['g'] }]",
            1,
            "another rule",
        ),
        ("[[scripts.shifts]]\nfrom = '25:00'", 2, "time of day"),
        ("[scripts]\nverifier = 'v.luau'", 2, "not supplied"),
    ] {
        for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let error = get_policy_error(text.as_str());
            assert!(
                error.starts_with(&format!("line {line}, ")) && error.contains(cause),
                "{text}\n{error}"
            );
        }
    }
}

#[test]
fn policy_validation_reports_script_load_errors() {
    for (key, script, cause) in [
        ("verifier", "function verify(job)\n  if then\nend", "scripts.verifier: s.luau:2: "),
        ("verifier", "local function verify(job) end", "defines no global function verify"),
        ("verifier", "reject('no')", "only within verify"),
        ("scheduler", "function verify(job) end", "defines neither priority"),
        (
            "trials.new",
            "while true do end",
            "scripts.trials.new: s.luau: the script took more than 100000 steps",
        ),
        ("scheduler", &format!("x = {}1", "(".repeat(100_000)), "s.luau"),
    ] {
        let error = get_policy_error(build_source(
            &format!("[scripts]\n{key} = 's.luau'"),
            &[("s.luau", script)],
        ));
        assert!(error.starts_with("line 2, ") && error.contains(cause), "{error}");
    }
    let text = "[scripts]\nscheduler = 's'\ntime_zone = 'Europe/Atlantis'";
    assert!(
        get_policy_error(build_source(text, &[("s", "function priority() end")]))
            .starts_with("line 3, ")
    );
}

#[test]
fn commented_examples_in_policy_template_are_valid() {
    let operator = "olga".parse().unwrap();
    let options =
        TemplateOptions { operator, single_user: false, filesystems: vec![], mapped_peers: vec![] };
    let is_example = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let template_text = render_template(&options);
    let lines = template_text
        .lines()
        .map(|line| line.strip_prefix("# ").filter(is_example).unwrap_or(line));
    let text = lines.collect::<Vec<_>>().join("\n");
    let policy =
        Policy::parse(&build_source(&text, &[("verify.luau", ""), ("order.luau", "")])).unwrap();
    assert!(policy.mail.is_some() && !policy.users.map.is_empty());
}

#[test]
fn bom_and_crlf_do_not_change_parsed_policy() {
    let original = load_example("site.toml");
    let mut converted = original.clone();
    for text in converted.scripts.values_mut().chain([&mut converted.text]) {
        *text = format!("\u{feff}{}", text.replace('\n', " \r\n").replace(" = ", "\t=\t"));
    }
    assert_eq!(**crate::create_verifier(converted).policy(), Policy::parse(&original).unwrap());
}

#[test]
fn load_errors_include_file_path() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("policy.toml");
    for (bytes, cause) in [
        (
            b"[scripts]\nverifier = 'gone.luau'".to_vec(),
            "line 2, column 12: scripts.verifier: cannot read",
        ),
        (b"[scripts]\nverifier = '/dev/zero'".to_vec(), "too large"),
        (b"\n# caf\xe9".to_vec(), "line 2 is not UTF-8"),
        (b"\r\n".to_vec(), "is empty"),
        (vec![b'\n'; MAX_POLICY_BYTES + 1], "the limit is 4mb"),
    ] {
        fs::write(&path, bytes).unwrap();
        let error = hansa_verifier::load_policy(&path).unwrap_err().to_string();
        assert!(error.contains("policy.toml") && error.contains(cause), "{error}");
    }
}
