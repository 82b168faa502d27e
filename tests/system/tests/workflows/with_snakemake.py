"""Snakemake's cluster-generic executor: a workflow, a failing rule, and an interrupt."""

import signal
import subprocess
from pathlib import Path

from common import TIMEOUT_S, build_barrier_command, list_jobs, wait_until

SNAKEFILE = f"""
rule both:
    input: "left", "right"
rule left:
    output: "left"
    shell: "{build_barrier_command("a", "b")}; echo $PBS_JOBID > left"
rule right:
    output: "right"
    shell: "{build_barrier_command("b", "a")}; echo $PBS_JOBID > right"
rule failing:
    output: "never"
    shell: "exit 3"
rule long:
    output: "later"
    shell: "touch started; sleep 600"
"""

STATUS_SCRIPT = """#!/bin/sh
full=$(qstat -xf "$1") || exit
case $full in
    *"job_state = F"*"Exit_status = 0"*) echo success ;;
    *"job_state = F"*) echo failed ;;
    *) echo running ;;
esac
"""


def start_snakemake(rule: str) -> subprocess.Popen[bytes]:
    options = {
        "--executor": "cluster-generic",
        "--cluster-generic-submit-cmd": "qsub -V -l select=1:ncpus={threads}:mem=1gb",
        "--cluster-generic-status-cmd": str(Path("status").absolute()),
        "--cluster-generic-cancel-cmd": "qdel",
        # Snakemake cancels nothing if it is interrupted during a status check.
        "--seconds-between-status-checks": "10" if rule == "long" else "1",
        "--scheduler": "greedy",
        "--jobs": "2",
    }
    arguments = [argument for option in options.items() for argument in option]
    return subprocess.Popen(["snakemake", rule, *arguments])


def main() -> None:
    # A shell's background jobs ignore SIGINT, and Snakemake would inherit that disposition.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Path("Snakefile").write_text(SNAKEFILE)
    Path("status").write_text(STATUS_SCRIPT)
    Path("status").chmod(0o755)

    assert start_snakemake("both").wait(TIMEOUT_S) == 0
    job_ids = {Path(name).read_text() for name in ["left", "right"]}
    assert job_ids == {"1.site1\n", "2.site1\n"}, job_ids
    assert start_snakemake("failing").wait(TIMEOUT_S) == 1

    interrupted = start_snakemake("long")
    wait_until("the rule runs", Path("started").exists)
    interrupted.send_signal(signal.SIGINT)
    interrupted.wait(TIMEOUT_S)
    wait_until("the job is deleted", lambda: list_jobs()[-1].get("Exit_status") == 271)


if __name__ == "__main__":
    main()
