"""Decide when a Slurm job has ended.

submitit counts a SUSPENDED job as ended and a PREEMPTED one as active, whether or not it is requeued.
"""

import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

import submitit
from submitit.slurm.slurm import SlurmInfoWatcher

POLL_SECONDS = 10.0
ACCOUNTING_REFRESH_SECONDS = 60
# Every other state, such as SUSPENDED, CONFIGURING or REQUEUE_HOLD, is that of a job that may still run.
FINAL_STATES = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)


class StateWatcher(SlurmInfoWatcher):
    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        """Return False, or the base class would stop refreshing a job that Slurm may still requeue."""
        return False


def wait_for_jobs(tasks: Sequence["submitit.Job[Any]"]) -> Iterator["submitit.Job[Any]"]:
    """Yield each task once it has written its result, or has left the queue without one."""
    watcher = StateWatcher(ACCOUNTING_REFRESH_SECONDS)
    for task in tasks:
        task.watcher = watcher
        watcher.register_job(task.job_id)
    pending, previously_ended, ever_queued = list(tasks), set[str](), set[str]()
    while pending:
        if previously_ended:
            watcher.update()
        ended = _find_ended_jobs([task for task in pending if not task.done()], ever_queued)
        # Two polls in a row, since accounting and the file system lag behind the queue.
        for task in [task for task in pending if task.done() or task.job_id in ended & previously_ended]:
            pending.remove(task)
            ended.discard(task.job_id)
            yield task
        previously_ended = ended
        if pending:
            time.sleep(POLL_SECONDS)


def _find_ended_jobs(tasks: Sequence["submitit.Job[Any]"], ever_queued: set[str]) -> set[str]:
    """Return the IDs of the jobs that squeue no longer lists, and add those that it lists to `ever_queued`.

    sacct reports a requeued job's last state for a while, and no state where accounting is off.
    """
    states = {task.job_id: task.state.split()[0].rstrip("+") for task in tasks}  # as in "CANCELLED by 1000"
    final = {job_id for job_id, state in states.items() if state in FINAL_STATES}
    unknown = {job_id for job_id, state in states.items() if state == "UNKNOWN"}
    if not (final or unknown):
        return set()
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    try:
        queued = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):  # a busy controller must not end the sweep
        return final
    ever_queued.update(queued)
    return (final | (unknown & ever_queued)).difference(queued)
