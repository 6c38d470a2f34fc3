"""Find the control groups (version 1 or 2) whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path

CGROUP_MOUNT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def list_cgroups(controller: str, mount: Path, membership: Path) -> Iterator[tuple[int, Path]]:
    """Yield the version and directory of this process's group for `controller`, and of its ancestors.

    In a container, only the directories nearest to `mount` may exist.
    """
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group_name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, root = (1, mount / controller) if controllers else (2, mount)
        group = Path(group_name.lstrip("/"))
        yield from ((version, root / ancestor) for ancestor in (group, *group.parents))
