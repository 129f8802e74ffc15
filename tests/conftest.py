import gc
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from daqmill.launch.broker import LocalBroker
from tools.harness import stack
from tools.harness.command_server import CommandServer
from tools.harness.webhook import Webhook

# A background job of a shell ignores SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for tool in ("rabbitmq", "rclone"):
    os.environ["PATH"] = f"{Path(__file__).parents[1]}/.tools/{tool}/bin:{os.environ['PATH']}"

stack.command_server = CommandServer()

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=5000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    """The long files go first, so that the workers end together."""
    long = "monitor", "services", "simulation", "system"
    items.sort(key=lambda item: item.path.parent.name not in long)


def pytest_collection_finish():
    gc.freeze()  # What the imports have made stays, and need not be searched for garbage again.


@pytest.fixture(scope="session")
def samples():
    if "DAQMILL_SAMPLES" not in os.environ:
        pytest.skip("DAQMILL_SAMPLES does not name the folder of real data files")
    return Path(os.environ["DAQMILL_SAMPLES"]).absolute()


@pytest.fixture(scope="session")
def rabbitmq():
    """A real RabbitMQ, which `make test` installs. A test may kill it, and start it again."""
    # As RabbitMQ does by default from 4.3 on.
    with LocalBroker("deprecated_features.permit.transient_nonexcl_queues = false") as local:
        yield local


@pytest.fixture(scope="session")
def broker(rabbitmq):
    return rabbitmq.url


@pytest.fixture
def webhook(monkeypatch):
    """A real HTTP server, whose URL has a secret and is in the variable SHIFT_CHAT."""
    with Webhook() as server:
        monkeypatch.setenv("SHIFT_CHAT", server.url)
        yield server


@pytest.fixture
def full_disk():
    """Within `with full_disk(size)`, the kernel lets no file grow past `size`."""

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
