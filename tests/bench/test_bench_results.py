import json
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench import compare, report, results, targets, timing_lock
from bench.gpu import stages
from bench.harness import Timing, create_agreement_check, time_interleaved
from bench.machine import strip_directories

MACHINE = {"name": "Made Up", "device": "cpu", "processor": "Made Up", "cores": 2, "instructions": "AVX2"}


def create_run(started="2001-01-01", **overrides):
    return {
        "started": started,
        "command": "pytest bench",
        "threads": 2,
        "versions": {"torch": "2"},
    } | overrides


def create_case(name, medians, spread=0.02, notes=None, **parameters):
    timings = {
        implementation: Timing(9, [median * (1 - spread / 2), median, median * (1 + spread / 2)])
        for implementation, median in medians.items()
    }
    entry = results.create_case_entry(name, parameters, {"images": 10}, True, timings)
    return {results.format_case_key(name, parameters): entry | ({"notes": notes} if notes else {})}


def create_operator_case(shape, ratio):
    medians = {"promea": 1, "torch.fft": 9, "ducc0": ratio, "limit": 0.1}
    return create_case("align", medians, shape=shape, ndim=2 if len(shape) == 4 else 1)


def write_results(path, *cases, machine=MACHINE, **run_fields):
    for entries in cases:
        results.merge_results(path, machine, create_run(**run_fields), "cases", entries)
    return path


def test_merge_replaces_equal_keys_and_drops_unreferenced_runs(tmp_path):
    path = write_results(
        tmp_path / "r.json", create_case("a", {"promea": 1}), create_case("b", {"promea": 2}), started="first"
    )
    write_results(path, create_case("a", {"promea": 3.14159}), started="second")
    actual = {
        key: (entry["seconds"]["promea"]["median"], entry["run"])
        for key, entry in results.read_results(path)["cases"].items()
    }
    assert actual == {"a": (3.142, "second"), "b": (2, "first")}
    write_results(path, create_case("b", {"promea": 4}), started="third")
    assert list(results.read_results(path)["runs"]) == ["second", "third"]


def test_merge_rejects_results_of_another_machine(tmp_path):
    path = write_results(tmp_path / "r.json", create_case("a", {"promea": 1}))
    before = path.read_bytes()
    with pytest.raises(ValueError, match="Made Up"):
        write_results(path, create_case("a", {"promea": 2}), machine=MACHINE | {"name": "Other"})
    assert path.read_bytes() == before


def test_strip_directories_removes_external_paths():
    command = f"{results.ROOT}/bench/test_data.py --data=/home/me/sets/pacs --data ../../me/x/ ~/me/y.json"
    assert strip_directories(command) == "bench/test_data.py --data=pacs --data x/ y.json"


@pytest.mark.parametrize(
    ("shape", "min_ratio"),
    [
        ((16, 3, 224, 224), 3),
        ((4096, 768), 3),
        ((8, 3, 180, 384), 2),
        ((1, 3, 512, 512), 1.5),
        ((16, 3, 224, 227), 1),
        ((16, 3, 176, 176), 1),
    ],
)
def test_operator_target_depends_on_shape(shape, min_ratio):
    [entry] = create_operator_case(shape, 1).values()
    assert max(target[2] for target in targets.get_operator_targets(entry, "cpu")) == min_ratio


def test_report_aggregates_operators_and_lists_missed_targets(tmp_path):
    cases = (
        create_operator_case((16, 3, 224, 224), 4),
        create_operator_case((16, 3, 128, 128), 2.5),
        create_operator_case((1, 3, 64, 64), 1.6),
    )
    text = report.summarize_results(results.read_results(write_results(tmp_path / "r.json", *cases)))
    assert "small factors (2 cases) | best FFT | 2.50x to 4.00x, median 3.25x | 3x: **missed** |" in text
    assert "Below 3x best FFT: align shape=16x3x128x128 ndim=2 (2.50x)." in text
    assert "1.5x: met" in text
    assert text.count("missed") == 1


@pytest.mark.parametrize(("device", "missed"), [("cpu", ["limit"]), ("cuda", ["plain", "tuned"])])
def test_targets_depend_on_device(tmp_path, device, missed):
    step = create_case("paper step", {"promea": 1, "plain": 5, "tuned": 1.6, "limit": 0.8})
    path = write_results(tmp_path / "r.json", step, machine=MACHINE | {"device": device})
    assert [row.baseline for row in targets.build_rows(results.read_results(path)) if not row.met] == missed


def test_time_memory_and_scaling_targets(tmp_path):
    path = write_results(
        tmp_path / "r.json",
        create_case("promea --help", {"promea": 0.4}),
        create_case("first prediction", {"promea": 3.5, "import torch": 2}),
        create_case("promea train", {"promea": 1}, notes={"peak_gb": {"promea": 4.5}}),
        create_case("second run", {"promea": 1}, notes={"remade": {"compiled files": [1, 9]}}),
    )
    sizes = {"images": [10, 100], "peak_gb": [1, 2], "memory_gb": 4}
    growth = {"linear": sizes | {"seconds": [1, 10]}, "square": sizes | {"seconds": [1, 100]}}
    results.merge_results(path, MACHINE, create_run(), "scale", growth)
    statuses = {row.work: row.met for row in targets.build_rows(results.read_results(path)) if row.target}
    assert {work for work, met in statuses.items() if met} == {"first prediction", "linear"}
    assert len(statuses) == 6


def test_smoke_runs_are_not_reported(tmp_path):
    with pytest.raises(SystemExit):
        report.main(
            [str(write_results(tmp_path / "r.json", create_operator_case((2, 3, 32, 32), 5), scale="smoke"))]
        )


def test_docs_are_rewritten_only_between_markers(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    page, original = tmp_path / "page.md", report.PAGE.read_text()
    page.write_text(original)
    monkeypatch.setattr(report, "PAGE", page)
    monkeypatch.setattr(report, "PLOT", tmp_path / "plot.svg")
    report.main(
        [str(write_results(tmp_path / "r.json", create_operator_case((16, 3, 224, 224), 4))), "--docs"]
    )
    text = page.read_text()
    assert "4.00x" in text
    assert text.split(report.START)[0] == original.split(report.START)[0]
    assert text.split(report.END)[1] == original.split(report.END)[1]
    assert "small factors" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("medians", "spread", "peak", "status"),
    [
        ({"promea": 1.3, "plain": 4}, 0.02, 1, 1),
        ({"promea": 1.3, "plain": 4}, 0.4, 1, 0),
        ({"promea": 2, "plain": 8}, 0.02, 1, 0),
        ({"promea": 0.5, "plain": 4}, 0.02, 1, 0),
        ({"promea": 1, "plain": 4}, 0.02, 1.5, 1),
    ],
    ids=["slower", "within the spread", "busy machine", "faster", "more memory"],
)
def test_compare_fails_only_on_regressions(tmp_path, capsys, medians, spread, peak, status):
    old = write_results(
        tmp_path / "old.json", create_case("a", {"promea": 1, "plain": 4}, notes={"peak_gb": {"promea": 1}})
    )
    new = write_results(
        tmp_path / "new.json", create_case("a", medians, spread, {"peak_gb": {"promea": peak}})
    )
    assert compare.main([str(old), str(new)]) == status
    assert ("WORSE" in capsys.readouterr().out) == bool(status)


def test_implementations_alternate_after_check():
    calls = []
    implementations = {name: lambda name=name: calls.append(name) for name in "ab"}
    options = {"seconds": 0, "rounds": 3, "processes": True, "check": lambda _: calls.append("?")}
    timings = time_interleaved(implementations, torch.device("cpu"), **options)
    assert "".join(calls) == "ab?baab"
    assert timings["a"].summarize_samples()["rounds"] == 3


@pytest.mark.parametrize("output", [torch.full((3,), 1.1), torch.full((3,), torch.nan), torch.ones(1)])
def test_agreement_check_rejects_different_output(output):
    create_agreement_check(0.01)({"promea": torch.ones(3), "other": torch.ones(3), "limit": None})
    with pytest.raises(AssertionError):
        create_agreement_check(0.01)({"promea": torch.ones(3), "other": output})


def test_stage_is_killed_at_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "GRACE_SECONDS", 0.1)
    script = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    assert (
        stages.run_stage(
            ["-c", script],
            0.4,
            os.environ,
            tmp_path / "s.log",
            timing_lock.open_shared_lock(tmp_path / "lock"),
        )["status"]
        == "timed out"
    )


def test_stage_distinguishes_failures_from_missing_packages(tmp_path):
    (tmp_path / "test_a.py").write_text("def test_good(): pass\ndef test_bad(): assert 1 == 2\n")
    (tmp_path / "test_b.py").write_text("import an_absent_package\n")
    arguments = ["-m", "pytest", str(tmp_path), "--continue-on-collection-errors"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = stages.run_stage(
        arguments, 120, environment, tmp_path / "s.log", timing_lock.open_shared_lock(tmp_path / "lock")
    )
    assert result["status"] == "failed"
    assert result["tests"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert result["skipped"] == {"needs an_absent_package": 1}
    assert str(tmp_path) not in json.dumps(result)


def test_timing_waits_until_other_processes_are_idle(tmp_path, monkeypatch):
    local_lock, other_lock = (timing_lock.open_shared_lock(tmp_path / "lock") for _ in range(2))
    monkeypatch.setenv(timing_lock.DESCRIPTOR_VARIABLE, str(local_lock))
    calls = queue.Queue()
    with ThreadPoolExecutor(1) as pool:
        implementations = {"promea": lambda: calls.put(None) or time.sleep(0.02)}
        timings = pool.submit(
            time_interleaved, implementations, torch.device("cpu"), seconds=0, rounds=2, warmup=0
        )
        calls.get(timeout=60)
        with pytest.raises(queue.Empty):
            calls.get(timeout=0.2)
        os.close(other_lock)
        assert timings.result()["promea"].summarize_samples()["rounds"] == calls.qsize() == 2
    assert timings.result()["promea"].cold is None
