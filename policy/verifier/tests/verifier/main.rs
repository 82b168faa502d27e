//! Tests of the policy file and the verifier through their public API.

#![cfg(test)]

mod policy_file;
mod properties;
mod remote_jobs;
mod rules;
mod scheduler_scripts;
mod script;
mod users;

use hansa_model::policy::PolicySource;
use hansa_model::{Arrangement, Caller, Chunk, EquivalenceClass, FileAccess, JobSpec, UserId};
use hansa_verifier::Verifier;

/// Builds a policy source with `scripts` given as `(path, text)` pairs.
fn build_source(text: &str, scripts: &[(&str, &str)]) -> PolicySource {
    let scripts = scripts.iter().map(|&(path, text)| (path.into(), text.into())).collect();
    PolicySource { text: text.into(), scripts }
}

fn create_verifier(source: impl Into<PolicySource>) -> Verifier {
    Verifier::new("here".parse().unwrap(), &source.into()).unwrap()
}

fn get_policy_error(source: impl Into<PolicySource>) -> String {
    Verifier::new("here".parse().unwrap(), &source.into()).err().unwrap().to_string()
}

fn load_example(name: &str) -> PolicySource {
    let path = format!("{}/../../deploy/examples/{name}", env!("CARGO_MANIFEST_DIR"));
    hansa_verifier::load_policy(path.as_ref()).unwrap()
}

/// Parses an account name followed by its groups, such as `"alice staff physics"`.
fn parse_caller(text: &str) -> Caller {
    let mut names = text.split(' ');
    let name = names.next().unwrap().parse().unwrap();
    Caller::new(name, names.map(|group| group.parse().unwrap()).collect())
}

/// Parses job options such as `q=short count=2 ncpus=4`. Other keys are chunk resources, or
/// job-wide resources with the prefix `job.`. `+` starts another chunk.
fn parse_job(options: &str) -> JobSpec {
    let mut spec = JobSpec::default();
    spec.files.submit_dir = "/home".into();
    for option in options.split_whitespace() {
        let (key, value) = option.split_once('=').unwrap_or((option, ""));
        let request = &mut spec.request;
        let chunk = request.chunks.last_mut().unwrap();
        match key {
            "+" => request.chunks.push(Chunk::default()),
            "q" => spec.queue = Some(value.parse().unwrap()),
            "P" => spec.project = Some(value.parse().unwrap()),
            "group" => spec.group = Some(value.parse().unwrap()),
            "soft" => spec.limits.soft_walltime = Some(value.parse().unwrap()),
            "once" => spec.rerunnable = false,
            "pe" => request.parallel_environment = Some(value.into()),
            "walltime" => request.walltime = value.parse().unwrap(),
            "pack" => request.place.arrangement = Arrangement::Pack,
            "scatter" => request.place.arrangement = Arrangement::Scatter,
            "count" => chunk.count = value.parse().unwrap(),
            "ncpus" => chunk.ncpus = value.parse().unwrap(),
            "ngpus" => chunk.ngpus = value.parse().unwrap(),
            "mem" => chunk.mem = value.parse().unwrap(),
            _ => match key.strip_prefix("job.") {
                Some(name) => _ = request.job_wide.insert(name.into(), value.into()),
                None => _ = chunk.resources.insert(key.into(), value.into()),
            },
        }
    }
    spec
}

fn parse_user_id(text: &str) -> UserId {
    let (name, site) = text.split_once('@').unwrap();
    UserId { name: name.parse().unwrap(), site: site.parse().unwrap() }
}

fn build_class(owner: &str, options: &str) -> EquivalenceClass {
    let JobSpec { group, project, queue, priority, request, .. } =
        parse_job(&format!("q=grid walltime=1h mem=1gb {options}"));
    let (owner, queue) = (parse_user_id(owner), queue.unwrap());
    EquivalenceClass {
        owner,
        group,
        project,
        queue,
        priority,
        request,
        file_access: FileAccess::Any,
        has_stage_in: false,
        version: hansa_model::Version::FIRST,
    }
}

/// Verifies a job and formats the result: `queue walltime select` followed by the reported reasons,
/// or `reason: message` on rejection.
fn format_verify_result(verifier: &Verifier, caller_text: &str, options: &str) -> String {
    let mut spec = parse_job(options);
    match verifier.verify_job(&parse_caller(caller_text), &mut spec) {
        Ok(corrections) => {
            let reported = corrections
                .iter()
                .filter(|correction| !correction.is_quiet)
                .map(|correction| format!(" [{}]", correction.reason));
            let (queue, request) = (spec.queue.unwrap(), spec.request);
            format!(
                "{queue} {} {}{}",
                request.walltime,
                request.format_select(),
                reported.collect::<String>()
            )
        }
        Err(rejection) => format!("{}: {rejection}", rejection.reason),
    }
}

/// Verifies each case as user alice. The expected value is the entire result or, if it ends with
/// `:`, its prefix.
#[track_caller]
fn assert_verify_results(verifier: &Verifier, cases: &[(&str, &str)]) {
    for (options, expected) in cases {
        let actual = format_verify_result(verifier, "alice staff", options);
        let is_match =
            actual == *expected || (expected.ends_with(':') && actual.starts_with(expected));
        assert!(is_match, "{options}\n  actual {actual}\n  expected {expected}");
    }
}
