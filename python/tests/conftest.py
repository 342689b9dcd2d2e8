"""tools/test installs the wheel, and sets PINION_TEST_BIN to the folder of the wheels and the stand-ins."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinion
from support import Job


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("PINION_TOKEN", "test")


@pytest.fixture
def start():
    """Give a function that starts a whole job in this process."""
    with contextlib.ExitStack() as stack:

        def start(workers=1, servers=1, **settings):
            address = stack.enter_context(pinion.Scheduler(workers=workers, servers=servers)).address
            roles = [(pinion.Worker, rank) for rank in range(workers)] + [(pinion.Responder, rank) for rank in range(servers)]
            with ThreadPoolExecutor(len(roles)) as threads:
                nodes = list(threads.map(lambda role: role[0](address, rank=role[1], timeout=60, **settings), roles))
            for node in reversed(nodes):
                stack.enter_context(node)
            return Job(address, nodes[:workers], nodes[workers:])

        yield start


@pytest.fixture
def worker(start):
    return start().workers[0]


@pytest.fixture(params=["shm", "tcp"])
def provider(request):
    return request.param


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI") == "true":
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
