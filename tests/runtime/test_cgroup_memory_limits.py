import os

import pytest

from promea.runtime import memory

MACHINE_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "4096"}, 4096),
        ("0::/slurm/job", {"slurm/job/memory.max": "8192", "slurm/memory.high": "4096"}, 4096),
        ("4:memory:/slurm/job\n3:cpu:/other", {"memory/slurm/job/memory.limit_in_bytes": "4096"}, 4096),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "4096"}, 4096),
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/job", {"other/memory.max": "4096"}, MACHINE_MEMORY),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, MACHINE_MEMORY),
    ],
)
def test_usable_memory_is_lowest_enclosing_limit(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert memory.get_memory_limit() == expected
