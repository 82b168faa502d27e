//! Seeded property tests: parsing never panics, and verification completes a job and is idempotent.

use hansa_model::policy::Policy;
use hansa_model::{ByteSize, DurationMs};
use hansa_property::prop::collection::vec;
use hansa_property::prop::sample::{Index, select, subsequence};
use hansa_property::{Strategy, any, check_property};

use crate::{create_verifier, load_example, parse_caller, parse_job};

const EXAMPLES: [&str; 3] = ["site.toml", "quanah.toml", "hrothgar.toml"];

const MUTATION_FRAGMENTS: &[&str] = &[
    "",
    "\"",
    "'",
    "[",
    "]]",
    "{",
    "=",
    ".",
    "\n",
    "\r",
    "\0",
    "\u{feff}",
    "é",
    "`",
    "0",
    "-1",
    "nan",
    "\"\"",
    "[]",
    "{}",
    "true",
    "\"*\"",
    "\"@\"",
    "\"1é\"",
    "\"0s\"",
    "9223372036854775807",
    "1979-05-27",
];

#[test]
fn mutated_policy_text_never_panics() {
    let sources = EXAMPLES.map(load_example);
    let mut accepted_count = 0;
    let edits = vec((0..3, any::<[Index; 3]>(), select(MUTATION_FRAGMENTS)), 1..4);
    check_property(1500, (0..sources.len(), edits), |(source_index, edits)| {
        let mut source = sources[source_index].clone();
        let lines = source.text.lines().filter(|line| !line.starts_with('#'));
        let mut lines: Vec<String> = lines.map(str::to_owned).collect();
        for (operation, [first, second, offset], fragment) in edits {
            let (index, other_index) = (first.index(lines.len()), second.index(lines.len()));
            let line = &mut lines[index];
            match (operation, line.find('=')) {
                (0, Some(equals)) => line.replace_range(equals + 1.., fragment),
                (1, _) => line
                    .insert_str(line.floor_char_boundary(offset.index(line.len() + 1)), fragment),
                _ => lines.swap(index, other_index),
            }
        }
        source.text = lines.join("\n");
        match Policy::parse(&source) {
            Ok(_) => accepted_count += 1,
            Err(error) => assert!(error.position.is_some(), "{error}"),
        }
    });
    assert!(accepted_count > 20, "{accepted_count}");
}

#[test]
fn deeply_nested_toml_is_rejected() {
    for text in [format!("a = {}", "[".repeat(20_000)), format!("a{} = 1", ".a".repeat(20_000))] {
        assert!(Policy::parse(&text.as_str().into()).is_err());
    }
}

#[test]
fn verification_completes_job_and_is_idempotent() {
    let common_options = "count=2 count=12 count=720 count=4294967295 ncpus=0 ncpus=3 ncpus=36 ncpus=4294967295 \
        ngpus=1 mem=1gb mem=100gb mem=16000pb walltime=1h walltime=9d soft=3d pack scatter + once scratch_local=1gb";
    let base_options = [
        ["", "q=grid"],
        ["P=quanah", "P=hep pe=mpi count=36"],
        ["P=hrothgar q=serial pe=sm", "P=hrothgar q=west pe=west ncpus=12"],
    ];
    for (name, base_options) in EXAMPLES.into_iter().zip(base_options) {
        let (verifier, alice, mut accepted_count) =
            (create_verifier(load_example(name)), parse_caller("alice staff"), 0);
        let options =
            subsequence(common_options.split(' ').collect::<Vec<_>>(), ..=6).prop_shuffle();
        check_property(1000, (select(base_options.to_vec()), options), |(base_option, options)| {
            let options = format!("{base_option} {}", options.join(" "));
            let mut spec = parse_job(&options);
            if verifier.verify_job(&alice, &mut spec).is_err() {
                return;
            }
            accepted_count += 1;
            assert_eq!(
                spec.request.count_cpus(),
                parse_job(&options).request.count_cpus(),
                "{options}"
            );
            assert!(spec.request.walltime > DurationMs::ZERO && spec.queue.is_some(), "{options}");
            assert!(
                spec.request.chunks.iter().all(|chunk| chunk.mem > ByteSize::ZERO),
                "{options}"
            );
            let mut reverified = spec.clone();
            let corrections = verifier.verify_job(&alice, &mut reverified).unwrap();
            assert_eq!(reverified, spec, "{options}");
            assert!(
                corrections.iter().all(|correction| correction.reason == "script-note"),
                "{options}"
            );
        });
        assert!(accepted_count > 100, "{name}: {accepted_count}");
    }
}
