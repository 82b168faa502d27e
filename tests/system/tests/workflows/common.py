"""Helpers shared by the workflow drivers."""

import json
import subprocess
import time
from collections.abc import Callable
from typing import Any

TIMEOUT_S = 180


def wait_until(description: str, predicate: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not predicate():
        assert time.monotonic() < deadline, (
            f"timed out after {TIMEOUT_S} s waiting until {description}"
        )
        time.sleep(0.2)


def list_jobs() -> list[dict[str, Any]]:
    """The attributes of every job, finished or not."""
    output = subprocess.check_output(["qstat", "-x", "-f", "-F", "json"])
    return list(json.loads(output).get("Jobs", {}).values())


def build_barrier_command(own_file: str, peer_file: str) -> str:
    """A shell command that creates `own_file` and blocks until `peer_file` exists."""
    return f"touch {own_file}; until [ -e {peer_file} ]; do sleep 0.1; done"
