"""Whole jobs through faults, on the rig without Kubernetes. Each test has its own job, so they can run at once."""

import pytest

from tests.integration.supervisor.conftest import folder  # noqa: F401
from tests.scenarios.job import Job


@pytest.fixture
def job(folder):  # noqa: F811
    job = Job(folder)
    yield job
    job.delete()
