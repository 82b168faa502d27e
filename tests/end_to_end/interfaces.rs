//! Snapshots of the names that users' programs depend on, in `tests/golden/interfaces`.
//!
//! Descriptions are omitted, so that they can be reworded. After an intended change, run the tests
//! with `HANSA_UPDATE_SNAPSHOTS=1` and review the difference: a removed line breaks a user.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use hansa_model::policy::Policy;
use hansa_tests::{Grid, Site, build_hansa_command, wait_until};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::web::ApiClient;

const SNAPSHOT_DIRECTORY: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/golden/interfaces");

type InterfaceNames = BTreeSet<String>;

#[track_caller]
fn assert_snapshot(file_name: &str, actual: &InterfaceNames) {
    let path = Path::new(SNAPSHOT_DIRECTORY).join(file_name);
    if std::env::var_os("HANSA_UPDATE_SNAPSHOTS").is_some() {
        fs::write(&path, actual.iter().map(|name| format!("{name}\n")).collect::<String>())
            .unwrap();
    }
    let expected: InterfaceNames =
        fs::read_to_string(&path).unwrap().lines().map(String::from).collect();
    let removed: Vec<_> = expected.difference(actual).collect();
    let added: Vec<_> = actual.difference(&expected).collect();
    assert!(expected == *actual, "{file_name}: removed {removed:#?}, added {added:#?}");
}

/// Calls `visit` with the path and value of each scalar in `value`. Paths omit array indexes.
fn visit_scalars(path: &str, value: &Value, visit: &mut impl FnMut(&str, &Value)) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (key, field) in fields {
                visit_scalars(&format!("{path}.{key}"), field, visit);
            }
        }
        Value::Array(elements) if !elements.is_empty() => {
            for element in elements {
                visit_scalars(&format!("{path}[]"), element, visit);
            }
        }
        scalar => visit(path, scalar),
    }
}

fn fetch_text(site: &Site, path: &str) -> String {
    let (status, text) = ApiClient::from_site(site).send_request("GET", path, &Value::Null);
    assert_eq!(status, 200, "GET {path}: {text}");
    text
}

#[test]
fn openapi_document_and_metrics_match_snapshots() {
    let grid = Grid::builder().with_sites(2).start_grid();
    let site = grid.get_site(1);
    let document: Value = serde_json::from_str(&fetch_text(site, "/openapi.json")).unwrap();
    let mut names = InterfaceNames::new();
    visit_scalars("", &document, &mut |path, value| {
        if ![".description", ".summary", ".info.version"].iter().any(|key| path.ends_with(key)) {
            names.insert(format!("{path} = {value}"));
        }
    });
    assert_snapshot("openapi.txt", &names);

    wait_until("the metrics contain a round_trip_seconds sample", || {
        fetch_text(site, "/metrics").contains("round_trip_seconds{")
    });
    let mut names = InterfaceNames::new();
    for line in fetch_text(site, "/metrics").lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            names.insert(name_and_type.into());
        } else if let Some((name, labels)) = line.split_once('{')
            && !line.starts_with('#')
        {
            let label_names = labels.split(['"', ',']).filter(|token| token.ends_with('='));
            names.extend(label_names.map(|label_name| format!("{name} {label_name}")));
        }
    }
    // The `findings` and `clock_ahead` metrics are exported only while they have a sample.
    names.retain(|name| !name.contains("findings") && !name.contains("clock_ahead"));
    assert_snapshot("metrics.txt", &names);
}

/// Adds the usage line, options and subcommands in the `-h` output of `command`, recursively.
fn collect_command_names(command: &[&str], names: &mut InterfaceNames) {
    let help = build_hansa_command(command).arg("-h").expect_success();
    let mut section = "";
    for line in help.lines() {
        let Some(entry) = line.strip_prefix("  ") else {
            section = line;
            if line.starts_with("Usage:") {
                names.insert(line.into());
            }
            continue;
        };
        let name = entry.trim().split("  ").next().unwrap();
        if section == "Commands:" && name != "help" {
            collect_command_names(&[command, &[name]].concat(), names);
        } else if name.starts_with('-') {
            let annotations = ["[env: ", "[possible values: "].map(|label| {
                let annotation = entry.split_once(label).map_or("", |(_, suffix)| suffix);
                annotation.split(['=', ']']).next().unwrap()
            });
            let line = format!("{}: {name} {}", command.join(" "), annotations.concat());
            names.insert(line.trim().into());
        }
    }
}

#[test]
fn commands_and_options_match_snapshot() {
    let mut names = InterfaceNames::new();
    collect_command_names(&[], &mut names);
    assert_snapshot("commands.txt", &names);
}

/// Adds the keys and enumerated values that `T` accepts under `path`. They are read from the error
/// for an unknown key. A path element is a key, `[]` for an array element or `*` for any map key.
fn collect_toml_keys<T: DeserializeOwned>(path: &[&str], names: &mut InterfaceNames) {
    let mut probe = json!({"?": true});
    for &element in path.iter().rev() {
        probe = match element {
            "[]" => json!([probe]),
            "*" => json!({"name": probe}),
            key => json!({key: probe}),
        };
    }
    let Err(error) = serde_json::from_value::<T>(probe) else { return };
    let message = error.to_string();
    let children: Vec<_> = match message.split_once("`?`, expected") {
        Some((_, expected)) => expected.split('`').skip(1).step_by(2).collect(),
        None if path.last() == Some(&"*") && path.len() > 3 => return,
        None if message.ends_with("expected a sequence") => vec!["[]"],
        None => vec!["*"],
    };
    for child in children {
        let child_path = [path, &[child]].concat();
        if !matches!(child, "*" | "[]") {
            names.insert(child_path.join("."));
        }
        collect_toml_keys::<T>(&child_path, names);
    }
}

#[test]
fn policy_and_server_keys_match_snapshots() {
    let mut names = InterfaceNames::new();
    collect_toml_keys::<Policy>(&[], &mut names);
    assert_snapshot("policy.txt", &names);
    names.clear();
    collect_toml_keys::<hansa_server::ServerConfig>(&[], &mut names);
    assert_snapshot("server.txt", &names);
}

/// Checks the JSON fields of offline commands only. Commands that query a site print types that the
/// OpenAPI snapshot covers.
#[test]
fn json_fields_of_offline_commands_match_snapshot() {
    let directory = tempfile::tempdir().unwrap();
    let trace = "; MaxProcs: 2\n1 0 0 100 2 -1 -1 2 100 -1 1 1 1 1 1 1 -1 -1\n";
    for file_name in ["a.swf", "b.swf"] {
        fs::write(directory.path().join(file_name), trace).unwrap();
    }
    let script = "#PBS -l select=1:ncpus=2:mem=1gb:gpu_model=a -l walltime=60 -J 1-4%2 -q grid\n\
        #PBS -N name -m ae -M user@example.org -W stagein=a@host:/a,depend=afterok:1 -v A=1\n";
    let mut names = InterfaceNames::new();
    for command in [["lint", "--json", "-"].as_slice(), &["sim", "--json", "a.swf", "b.swf"]] {
        let output: Value =
            build_hansa_command(command).current_dir(&directory).stdin(script).parse_json_output();
        visit_scalars(command[0], &output, &mut |path, _| _ = names.insert(path.into()));
    }
    assert_snapshot("json.txt", &names);
}
