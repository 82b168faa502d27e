"""PSI/J: jobs that complete at two sites, fail, and are cancelled."""

from datetime import timedelta
from pathlib import Path

from common import TIMEOUT_S, build_barrier_command, list_jobs, wait_until
from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.pbs_base import PBSExecutorConfig


def submit_job(executor: JobExecutor, name: str, command: str) -> Job:
    spec = JobSpec(
        name=name,
        executable="/bin/sh",
        arguments=["-c", command],
        directory=Path.cwd(),
        stdout_path=Path(f"{name}.out").absolute(),
        resources=ResourceSpecV1(node_count=1, processes_per_node=1, memory=1 << 28),
        attributes=JobAttributes(
            duration=timedelta(minutes=10),
            queue_name="grid",
            custom_attributes={"pbs.c": "n"},
        ),
    )
    job = Job(spec)
    executor.submit(job)
    return job


def wait_for_result(job: Job) -> tuple[JobState, int | None]:
    status = job.wait(timedelta(seconds=TIMEOUT_S))
    assert status is not None, f"{job.native_id} did not finish within {TIMEOUT_S} s"
    return status.state, status.exit_code


def run_scenario(executor_name: str) -> None:
    config = PBSExecutorConfig(
        work_directory=Path.cwd(),
        queue_polling_interval=1,
        initial_queue_polling_delay=0,
    )
    executor = JobExecutor.get_instance(executor_name, config=config)
    first_file, second_file = f"{executor_name}.a", f"{executor_name}.b"
    concurrent_jobs = [
        submit_job(
            executor,
            "first",
            f"{build_barrier_command(first_file, second_file)}; echo met",
        ),
        submit_job(executor, "second", build_barrier_command(second_file, first_file)),
    ]
    results = [wait_for_result(job) for job in concurrent_jobs]
    assert results == [(JobState.COMPLETED, 0)] * 2
    assert Path("first.out").read_text() == "met\n"
    failing_job = submit_job(executor, "failing", "exit 3")
    assert wait_for_result(failing_job) == (JobState.FAILED, 3)

    # The wrapper of a failing program exits with 0, so this job kills its whole process group.
    killed_job = submit_job(executor, "broken", "kill -HUP 0")
    assert wait_for_result(killed_job)[0] == JobState.FAILED

    running_job = submit_job(executor, "long", "sleep 600")
    wait_until("the job runs", lambda: running_job.status.state == JobState.ACTIVE)
    running_job.cancel()
    # PSI/J maps only exit status 265 (SIGKILL) to CANCELED. SIGTERM gives 271, as in OpenPBS.
    assert wait_for_result(running_job)[0] == JobState.FAILED
    assert list_jobs()[-1]["Exit_status"] == 271


if __name__ == "__main__":
    run_scenario("pbs")
    run_scenario("pbs_classic")
