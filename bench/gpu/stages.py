"""Run one stage in a new process group with a timeout, and report its result."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from bench.machine import strip_directories
from bench.results import ROOT, Record
from bench.timing_lock import DESCRIPTOR_VARIABLE

# An interrupted pytest gets this long to write the report of its finished tests.
GRACE_SECONDS = 4
MAX_FAILURES = 40


def run_stage(
    arguments: Sequence[str],
    timeout: float | None,
    environment: Mapping[str, str],
    log: Path,
    lock_descriptor: int,
) -> Record:
    """Run Python with `arguments` for at most `timeout` seconds. It inherits `lock_descriptor`."""
    report, start_time = log.with_suffix(".xml"), time.monotonic()
    report.unlink(missing_ok=True)
    command = [sys.executable, *arguments, *([f"--junitxml={report}"] if "pytest" in arguments else [])]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**environment, DESCRIPTOR_VARIABLE: str(lock_descriptor)},
            stdout=output,
            stderr=output,
            start_new_session=True,
            pass_fds=[lock_descriptor],
        )
    try:
        status = "failed" if process.wait(timeout and timeout - GRACE_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):  # Compilers and DataLoader workers end with their stage.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    result: Record = {"status": status, "seconds": round(time.monotonic() - start_time, 1)}
    with suppress(OSError, ElementTree.ParseError):
        result |= _read_junit_report(report)
        counts = result["tests"]
        if status != "timed out" and counts and process.returncode in (0, 1, 5):
            result["status"] = (
                "failed" if "failed" in counts else "passed" if "passed" in counts else "skipped"
            )
    if result["status"] in ("failed", "timed out") and not result.get("failures"):
        result["log"] = strip_directories(log.read_text(errors="replace")[-1500:])
    return result


def _read_junit_report(report: Path) -> Record:
    counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    failures: dict[str, str] = {}
    for test in ElementTree.parse(report).iter("testcase"):
        if not test.get("name"):  # the one that was interrupted
            continue
        error = next((child for child in test if child.tag in ("failure", "error", "skipped")), None)
        if error is None:
            counts["passed"] += 1
            continue
        message, details = error.get("message", ""), error.text or ""
        missing = re.search(r"No module named '(?!promea|bench|tests)(\w+)", f"{message} {details}")
        if missing or error.tag == "skipped":
            counts["skipped"] += 1
            skipped[f"needs {missing[1]}" if missing else strip_directories(message)] += 1
        else:
            counts["failed"] += 1
            if len(failures) < MAX_FAILURES:
                reason = details[-300:] if message == "collection failure" else message[:300]
                failures[f"{test.get('classname')}::{test.get('name')}"] = strip_directories(reason)
    summary = {"tests": dict(counts), "skipped": dict(skipped), "failures": failures}
    return {name: value for name, value in summary.items() if value or name == "tests"}
