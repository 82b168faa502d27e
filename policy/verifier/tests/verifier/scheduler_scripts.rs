//! Tests of scheduling scripts through the scheduler plugin interface.

use hansa_model::{ByteSize, DurationMs, EquivalenceClass, NodeName, Resources, TimestampMs};
use hansa_scheduler::{PluginError, PluginJob, PluginNode, SchedulerPlugin};

use crate::{build_class, build_source, create_verifier};

fn create_plugin(table: &str, scripts: &[(&str, &str)]) -> Box<dyn SchedulerPlugin> {
    let mut plugin = create_verifier(build_source(&format!("[scripts]\n{table}"), scripts))
        .create_scheduler_plugin()
        .unwrap();
    plugin.begin_cycle(TimestampMs(0)).unwrap();
    plugin
}

fn build_plugin_job(class: &EquivalenceClass) -> PluginJob<'_> {
    PluginJob {
        class,
        account: &class.owner.name,
        is_remote: class.owner.site.as_str() != "here",
        wait_time: DurationMs::from_secs(10),
        pending_count: 1,
        priority: 5.0,
        expected_runtime: DurationMs::ZERO,
        running_jobs: 0,
        running_cpus: 0,
        usage_hours: 0.0,
    }
}

fn compute_job_priority(
    plugin: &mut dyn SchedulerPlugin,
    options: &str,
) -> Result<Option<f64>, PluginError> {
    plugin.compute_priority(&build_plugin_job(&build_class("alice@here", options)))
}

#[test]
fn example_scripts_rank_expected_job_first() {
    let (alice, ceo) = (build_class("alice@here", ""), build_class("ceo@here", ""));
    let (remote_ceo, key_application) =
        (build_class("ceo@there", ""), build_class("bob@here", "job.software=forecast"));
    let high_priority_job =
        PluginJob { priority: 900.0, usage_hours: 2.0, ..build_plugin_job(&alice) };
    let first_user = include_str!("../../../../deploy/examples/scripts/first-user.luau");
    let applications = include_str!("../../../../deploy/examples/scripts/key-applications.luau");
    let past_usage = include_str!("../../../../deploy/examples/scripts/past-usage.luau");
    for (script, first, second) in [
        (first_user, build_plugin_job(&ceo), high_priority_job),
        (first_user, high_priority_job, build_plugin_job(&remote_ceo)),
        (applications, build_plugin_job(&key_application), high_priority_job),
        (applications, high_priority_job, build_plugin_job(&ceo)),
        (
            past_usage,
            build_plugin_job(&ceo),
            PluginJob { wait_time: DurationMs::from_secs(99_999), ..high_priority_job },
        ),
        (
            past_usage,
            PluginJob { wait_time: DurationMs::from_secs(11), ..build_plugin_job(&ceo) },
            build_plugin_job(&ceo),
        ),
    ] {
        let mut plugin = create_plugin("scheduler = 's'", &[("s", script)]);
        let mut get_priority =
            |job: PluginJob| plugin.compute_priority(&job).unwrap().unwrap_or(job.priority);
        assert!(get_priority(first) > get_priority(second), "{script}");
    }
}

#[test]
fn nodes_are_stably_sorted_by_score() {
    let script = "function node_score(job, node) return tonumber(node.resources.spec) end";
    let mut plugin = create_plugin("scheduler = 's'", &[("s", script)]);
    let name: NodeName = "n".parse().unwrap();
    let resources =
        ["1", "?", "4.5", "1"].map(|spec| Resources::from([("spec".into(), spec.into())]));
    let (mem, free_mem) = (ByteSize(1), ByteSize(1));
    let build_node = |resources| PluginNode {
        name: &name,
        ncpus: 1,
        free_cpus: 1,
        mem,
        free_mem,
        load: 0,
        resources,
    };
    let job = build_class("alice@here", "");
    assert!(plugin.can_rank_nodes(&build_plugin_job(&job)));
    assert_eq!(
        plugin.rank_nodes(&build_plugin_job(&job), &resources.each_ref().map(build_node)).unwrap(),
        vec![2, 0, 3]
    );
    assert_eq!(plugin.compute_priority(&build_plugin_job(&job)).unwrap(), None);
}

#[test]
fn active_script_follows_time_windows() {
    let table = "scheduler = 'day'
        shifts = [{ from = '1:00', until = '2:00', scheduler = 'night' }, { days = ['fri'] }]";
    let scripts = [
        ("day", "function priority() return 1 end"),
        ("night", "function priority() return 2 end"),
    ];
    let mut plugin = create_plugin(table, &scripts);
    // Hour 0 is the start of a Thursday. The last step sets the clock back.
    for (hour, expected, next_hour) in [
        (0, Some(1.0), 1),
        (1, Some(2.0), 2),
        (2, Some(1.0), 24),
        (24, None, 25),
        (1, Some(2.0), 2),
    ] {
        let now = TimestampMs::from_secs(hour * 3600);
        assert_eq!(plugin.begin_cycle(now).unwrap(), expected.is_some());
        assert_eq!(compute_job_priority(&mut *plugin, "").unwrap(), expected);
        assert_eq!(
            plugin.get_next_change_time(now),
            Some(TimestampMs::from_secs(next_hour * 3600))
        );
    }
}

#[test]
fn failing_script_is_disabled_with_alert_and_retried() {
    for body in ["error('oops')", "while true do end", "return 0/0", "return 'high'"] {
        let script =
            format!("function priority(job) if job.ncpus == 2 then {body} end return 1 end");
        let mut plugin = create_plugin("scheduler = 's.luau'", &[("s.luau", &script)]);
        assert!(
            compute_job_priority(&mut *plugin, "ncpus=2")
                .unwrap_err()
                .to_string()
                .starts_with("s.luau")
        );
        assert_eq!(
            (plugin.begin_cycle(TimestampMs(1)).unwrap(), plugin.get_alerts().len()),
            (false, 1)
        );
        let retry_at = plugin.get_next_change_time(TimestampMs(1)).unwrap();
        assert!(plugin.begin_cycle(retry_at).unwrap());
        assert_eq!(
            (compute_job_priority(&mut *plugin, "").unwrap(), plugin.get_alerts()),
            (Some(1.0), vec![])
        );
    }
}

#[test]
fn trial_script_applies_on_request_and_fails_in_isolation() {
    let trial = "function priority(job) assert(job.ncpus == 1) return 2 end";
    let scripts = [("main", "function priority() return 1 end"), ("new", trial)];
    let mut plugin = create_plugin("scheduler = 'main'\ntrials.new = 'new'", &scripts);
    assert_eq!(compute_job_priority(&mut *plugin, "").unwrap(), Some(1.0));
    assert_eq!(compute_job_priority(&mut *plugin, "job.scheduler=new").unwrap(), Some(2.0));
    assert_eq!(compute_job_priority(&mut *plugin, "job.scheduler=new ncpus=2").unwrap(), Some(1.0));
    assert_eq!(compute_job_priority(&mut *plugin, "").unwrap(), Some(1.0));
    assert_eq!(plugin.get_alerts().len(), 1);
}

#[test]
fn script_steps_are_limited_per_cycle() {
    let script = "function priority() for _ = 1, 80 do end end";
    let mut plugin = create_plugin("scheduler = 's'\nmax_steps = 100", &[("s", script)]);
    let call_count =
        (0..200).take_while(|_| compute_job_priority(&mut *plugin, "").is_ok()).count();
    assert!((100..200).contains(&call_count), "{call_count}");
}

#[test]
fn scheduler_script_tables_keep_field_names() {
    let script = r#"
        local function list_keys(fields)
            local keys = {}
            for key in fields do table.insert(keys, key) end
            table.sort(keys)
            return table.concat(keys, " ")
        end
        function node_score(job, node)
            error(`[{list_keys(job)}] [{list_keys(job.chunks[1])}] [{list_keys(node)}]`)
        end"#;
    let mut plugin = create_plugin("scheduler = 's'", &[("s", script)]);
    let (name, resources) = (&"n".parse().unwrap(), &Resources::new());
    let (mem, free_mem) = (ByteSize(1), ByteSize(1));
    let node = PluginNode { name, ncpus: 1, free_cpus: 1, mem, free_mem, load: 0, resources };
    let error =
        plugin.rank_nodes(&build_plugin_job(&build_class("alice@here", "")), &[node]).unwrap_err();
    let expected = "[builtin_priority chunks exclusive expected_run groups guest mem ncpus ngpus \
        now priority queue reserve resources running_cpus running_jobs runs_as site usage_hours \
        user waited waiting walltime] [count mem ncpus ngpus resources] \
        [free_cpus free_mem load mem name ncpus resources]";
    assert!(format!("{error}").contains(expected), "{error}");
}
