"""CPU quotas of cgroups, and the ordered thread-pool map."""

import threading

import pytest

from promea.runtime.threads import map_in_threads, read_cgroup_quotas


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, [4]),
        (
            "2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas_are_rounded_up_to_whole_cpus(tmp_path, membership, files, expected):
    for name, content in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(read_cgroup_quotas(tmp_path, tmp_path / "cgroup")) == expected


def test_map_in_threads_runs_on_worker_threads_and_preserves_order():
    results = map_in_threads(lambda value: (value, threading.get_ident()), range(100))
    values, thread_ids = zip(*results, strict=True)
    assert values == tuple(range(100))
    assert threading.get_ident() not in thread_ids
