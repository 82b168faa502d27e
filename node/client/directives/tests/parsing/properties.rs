//! Property tests with fixed seeds: no input causes a panic, and formatted requests parse back
//! unchanged.

use hansa_model::{Arrangement, ByteSize, Chunk, PlacementSpec, ResourceRequest};
use hansa_property::prop::collection::vec;
use hansa_property::prop::option;
use hansa_property::prop::sample::{Index, select};
use hansa_property::{Strategy, any, check_property};

use crate::{headers, parse_job, parse_script};

const MUTATION_FRAGMENTS: &str = "\n#PBS |\n#$ |\n# @ |\n# @ queue\n| -l | -W | -v | -a | -o | -J | -pe | -t |select=|nodes=|\
    ncpus=|mem=|pmem=|procs=|place=|depend=|stagein=|total_tasks=|node=|blocking=|resources=|startdate=|\
    requirements=|environment=|output=|task_geometry=|h_vmem=|0|1|4294967295|18446744073709551615|\
    é|\0|\r|\\|\\\n|'|\"|,|:|+|=|#|$|${|$(|(|)|%|-|.|@|^|~|/| ";

fn generate_size(min_bytes: u64, shift_limit: u32) -> impl Strategy<Value = ByteSize> {
    (min_bytes..5000, 0..shift_limit).prop_map(|(bytes, shift)| ByteSize(bytes << shift))
}

#[test]
fn mutated_scripts_do_not_panic() {
    let fragments: Vec<_> = MUTATION_FRAGMENTS.split('|').collect();
    let scripts: Vec<_> = headers::load_cases().map(|(script, _)| script).collect();
    let edits = vec((any::<Index>(), 0..4_usize, vec(select(fragments), ..6)), 1..4);
    let mut accepted_count = 0;
    check_property(20_000, (select(scripts), edits), |(script, edits)| {
        let mut script = script.into_bytes();
        for (offset, removed_count, inserted) in edits {
            let start = offset.index(script.len() + 1);
            script
                .splice(start..script.len().min(start + removed_count), inserted.concat().bytes());
        }
        for job in parse_script(&[], &script).into_iter().flat_map(|parsed| parsed.jobs) {
            assert_eq!(job.spec.validate_options(), Ok(()));
            accepted_count += 1;
        }
    });
    assert!(accepted_count > 2000, "only {accepted_count} scripts were well formed");
}

#[test]
fn formatted_request_parses_to_equal_request() {
    let counts = (1..50_u32, 0..200_u32, 0..3_u32, option::of(0..9_u32), option::of(1..9_u32));
    let kind = select(&["^a", "a,b", "a:b+c", "4.8"]);
    let generate_chunk = (counts, generate_size(0, 40), kind).prop_map(|(counts, mem, kind)| {
        let (count, ncpus, ngpus, mpiprocs, ompthreads) = counts;
        let resources = [("kind".into(), kind.into())].into();
        Chunk { count, ncpus, mem, ngpus, mpiprocs, ompthreads, resources }
    });
    let arrangement = select(&[Arrangement::Free, Arrangement::Pack, Arrangement::Scatter]);
    let inputs = (vec(generate_chunk, 1..4), arrangement, any::<[bool; 2]>());
    check_property(500, inputs, |(chunks, arrangement, [exclusive, has_group])| {
        let place =
            PlacementSpec { arrangement, exclusive, group: has_group.then(|| "rack".into()) };
        let request = ResourceRequest { chunks, place, ..ResourceRequest::default() };
        let list = format!("select={},place={}", request.format_select(), request.place);
        assert_eq!(parse_job(&["-l", &list], "").spec.request, request);
    });
}

#[test]
fn distribution_across_chunks_preserves_totals() {
    let inputs = (1..40_u64, 1..40_u64, generate_size(1, 34), 0..100_u64);
    check_property(500, inputs, |(first_node_count, second_node_count, memory, gpu_count)| {
        let list = format!(
            "nodes={first_node_count}:ppn=2+{second_node_count},mem={memory},ngpus={gpu_count}"
        );
        let request = parse_job(&["-l", &list], "").spec.request;
        let totals =
            (request.count_chunks(), request.count_cpus(), request.sum_mem(), request.count_gpus());
        assert_eq!(
            totals,
            (
                first_node_count + second_node_count,
                2 * first_node_count + second_node_count,
                memory,
                gpu_count
            ),
            "{list}"
        );
    });
}
