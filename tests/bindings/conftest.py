import os

import pytest
from programs import BUILD
from running_jobs import Job


@pytest.fixture
def start_job():
    """Starts a Job with flags of `millpond run`: on a new device, or on that of job `beside`."""
    jobs = []
    environment = os.environ | {"PYTHONPATH": str(BUILD / "lib/millpond/python")}

    def start(*flags, beside=None):
        if beside:
            jobs.append(Job(flags, beside.evaluate("dict(os.environ)")))
        else:
            jobs.append(Job(["--emulate", "12GiB", *flags], environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
