import resource
from contextlib import contextmanager

import pytest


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
