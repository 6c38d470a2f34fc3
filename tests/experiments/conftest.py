import pytest

from promea.experiments.launchers import local
from promea.experiments.sweeps.execution import execute_job
from tests.support import TINY_SETTINGS


@pytest.fixture
def tiny():
    return TINY_SETTINGS | {"steps": 2}


@pytest.fixture
def launched(monkeypatch):
    """Do the jobs in this process, which has imported torch already, and list them."""
    seen = []

    def run_jobs(jobs, launch):
        seen.extend(jobs)
        yield from ((job, execute_job(job)) for job in jobs)

    monkeypatch.setattr(local, "run_jobs", run_jobs)
    return seen
