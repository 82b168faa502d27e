//! Fuzzes job scripts in every dialect. A first line that starts with `-` is used as `qsub`'s
//! command line.

#![no_main]

use hansa_directives::{JobSource, QsubOptions, RequestSummary, SubmitContext, parse_jobs};
use hansa_model::{JobSpec, codec};
use jiff::ZonedDateTime;

struct StubContext;

impl SubmitContext for StubContext {
    fn get_working_directory(&self) -> &str {
        "/home/ann/work"
    }

    fn get_hostname(&self) -> &str {
        "login"
    }

    fn get_user_name(&self) -> Option<String> {
        Some("ann".into())
    }

    fn get_variable(&self, name: &str) -> Option<Vec<u8>> {
        self.list_variables().into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    fn list_variables(&self) -> Vec<(String, Vec<u8>)> {
        vec![("HOME".into(), "/home/ann".into()), ("USER".into(), "ann".into())]
    }

    fn is_directory(&self, path: &str) -> bool {
        path.ends_with('d')
    }

    fn get_current_time(&self) -> ZonedDateTime {
        "2024-02-29T23:59:00[+01:00]".parse().expect("the timestamp literal must parse")
    }
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let first_line = text.split(|byte| *byte == b'\n').next().filter(|line| line.starts_with(b"-"));
    let line = String::from_utf8_lossy(first_line.unwrap_or_default());
    let arguments: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
    let source = JobSource::Script { name: Some("job.sh"), text };
    match QsubOptions::parse_arguments(&arguments)
        .and_then(|(options, _)| parse_jobs(source, &options, &StubContext))
    {
        Ok(parsed) => {
            for job in parsed.jobs {
                let _ = RequestSummary::from_spec(&job.spec);
                let received: JobSpec =
                    codec::decode(&codec::encode(&job.spec)).expect("an encoded spec must decode");
                assert_eq!(received, job.spec);
            }
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
});
