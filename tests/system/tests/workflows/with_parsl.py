"""Parsl: apps on pilot jobs at two sites, then its provider's own poll and cancel."""

import os
import sys
from pathlib import Path

import parsl
from common import build_barrier_command, list_jobs, wait_until
from parsl.app.errors import BashExitFailure
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SimpleLauncher
from parsl.providers import PBSProProvider


@parsl.bash_app
def run_shell(command: str) -> str:
    return command


def run_apps() -> None:
    provider = PBSProProvider(
        queue="grid",
        account="books",
        init_blocks=2,
        max_blocks=2,
        worker_init=f"export PATH={Path(sys.executable).parent}:$PATH; cd {Path.cwd()}",
    )
    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=1, provider=provider
    )
    with parsl.load(parsl.Config(executors=[executor], strategy="none")):
        futures = [
            run_shell(build_barrier_command("a", "b")),
            run_shell(build_barrier_command("b", "a")),
        ]
        assert [future.result() for future in futures] == [0, 0]
        failure = run_shell("exit 3").exception()
        assert isinstance(failure, BashExitFailure) and failure.exitcode == 3, failure
    wait_until(
        "both pilot jobs are cancelled",
        lambda: all(job["job_state"] == "F" for job in list_jobs()),
    )


def poll_and_cancel_jobs() -> None:
    provider = PBSProProvider(launcher=SimpleLauncher())
    provider.script_dir = os.getcwd()

    def get_state(job: str) -> JobState:
        return provider.status([job])[0].state

    failing_job = provider.submit("echo broken >&2; exit 3", 1)
    wait_until(
        "the job is in a terminal state",
        lambda: provider.status([failing_job])[0].terminal,
    )
    assert provider.status([failing_job])[0].stderr == "broken\n"

    marker_file = Path("started").absolute()
    running_job = provider.submit(f"touch {marker_file}; sleep 600", 1)
    wait_until(
        "the job runs",
        lambda: marker_file.exists() and get_state(running_job) == JobState.RUNNING,
    )
    assert provider.cancel([running_job]) == [True]


if __name__ == "__main__":
    run_apps()
    poll_and_cancel_jobs()
