"""These tests need a cluster: see "Tests" in docs/operating/kubernetes.md."""

import os

import pytest

from tests.cluster.cluster import Namespace


@pytest.fixture
def namespace(tmp_path, request):
    if "DAQMILL_HELM_ARGS" not in os.environ:
        pytest.skip("`make test-cluster` runs this")
    failures = request.session.testsfailed
    with Namespace(tmp_path) as fresh:
        yield fresh
        if request.session.testsfailed > failures:
            fresh.describe()
