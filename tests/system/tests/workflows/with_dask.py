"""dask-jobqueue: workers at two sites, one that fails to start, and scaling down."""

import os
from pathlib import Path

from common import TIMEOUT_S, list_jobs, wait_until
from dask_jobqueue import PBSCluster
from distributed import Client


def create_cluster(prologue: list[str]) -> PBSCluster:
    return PBSCluster(
        cores=1,
        memory="1GB",
        queue="grid",
        account="books",
        walltime="00:10:00",
        interface="lo",
        nanny=False,
        log_directory="logs",
        local_directory=os.getcwd(),
        job_script_prologue=prologue,
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
    )


def main() -> None:
    with create_cluster([]) as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=TIMEOUT_S)
        job_ids = client.run(os.getenv, "PBS_JOBID").values()
        assert sorted(job_ids) == ["1.site1", "2.site1"], job_ids
        assert sum(client.gather(client.map(abs, range(-20, 0)))) == 210
        failure = client.submit(int, "no number").exception()
        assert isinstance(failure, ValueError), failure

    with create_cluster(["exit 3"]) as failing_cluster:
        failing_cluster.scale(jobs=1)
        wait_until(
            "the worker job exits with 3",
            lambda: any(job.get("Exit_status") == 3 for job in list_jobs()),
        )

    marker_file = Path("started").absolute()
    with create_cluster([f"touch {marker_file}", "sleep 600"]) as blocked_cluster:
        blocked_cluster.scale(jobs=1)
        wait_until("the worker job runs", marker_file.exists)
    wait_until(
        "the worker job is deleted", lambda: list_jobs()[-1].get("Exit_status") == 271
    )
    assert os.path.exists("logs/1.site1.ER")


if __name__ == "__main__":
    main()
