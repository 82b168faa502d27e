//! Tests the cases of `headers.jsonl`, both unchanged and with other encodings and line endings.

use hansa_directives::RequestSummary;
use hansa_model::Program;
use serde_json::Value;

use crate::{assert_rejected, parse_job, parse_script};

pub fn load_cases() -> impl Iterator<Item = (String, Value)> {
    include_str!("headers.jsonl").lines().map(|line| {
        let mut case: Value = serde_json::from_str(line).expect("each line must be valid JSON");
        (
            case["script"].as_str().expect("script must be a string").to_owned(),
            case["expect"].take(),
        )
    })
}

#[test]
fn header_cases_parse_to_expected_values() {
    for (script, expected) in load_cases() {
        if let Some(expected_message) = expected["error"].as_str() {
            assert_rejected(&script, expected_message);
            assert_rejected(&script, "line ");
            continue;
        }
        let summary =
            serde_json::to_value(RequestSummary::from_spec(&parse_job(&[], &script).spec)).unwrap();
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&summary[key], value, "{key} of {script}");
        }
    }
}

#[test]
fn script_with_bom_and_crlf_parses_to_same_job() {
    for (script, _) in load_cases() {
        let windows_script = format!("\u{feff}{}", script.replace('\n', "\r\n"));
        assert_eq!(
            parse_script(&[], windows_script).map(|parsed| parsed.jobs),
            parse_script(&[], &script).map(|parsed| parsed.jobs)
        );
    }
}

#[test]
fn binary_data_in_script_is_preserved() {
    let normalize =
        |contents: &[u8]| match parse_script(&[], contents).unwrap().jobs.remove(0).payload.program
        {
            Program::Script { text, .. } => text.into_vec(),
            program => panic!("{program:?}"),
        };
    let archive = b"\x1f\x8b\x08\0\r\n#$ -x\r\n\xff";
    let self_extracting_script = [b"#!/bin/sh\r\ntail -n +3 $0\r\n".as_slice(), archive].concat();
    assert_eq!(
        normalize(&self_extracting_script),
        [b"#!/bin/sh\ntail -n +3 $0\n".as_slice(), archive].concat()
    );

    let here_document = b"#!/bin/sh\n# caf\xe9\ncat <<E\nGET /\r\nE\n";
    assert_eq!(normalize(here_document), here_document);
    assert_eq!(normalize(b"cut -d'\x01' -f1\r\nexit\r\n"), b"cut -d'\x01' -f1\nexit\n");
    assert_rejected("#!/bin/sh\n#PBS -N a\0\n", "line 2 of the script holds a NUL byte");
    assert_eq!(parse_script(&[], "\r\n").unwrap().warnings, ["the script is empty"]);
    assert!(
        parse_script(&[], b"\x7fELF\x02\x01\x01\0").unwrap_err().to_string().contains("not text")
    );
    assert!(parse_script(&[], b"\xff\xfe#\0!\0").unwrap_err().to_string().contains("UTF-16"));
    assert!(
        parse_script(&[], vec![b'#'; 5 << 20])
            .unwrap_err()
            .to_string()
            .contains("the limit is 4mb")
    );
}
