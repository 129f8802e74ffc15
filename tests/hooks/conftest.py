import socket
import subprocess

import pytest

from daqmill.launch.broker import free_ports
from tools.harness.stack import wait_for


def _listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A real S3 server on loopback. This is the directory that holds its bucket `beam`."""
    import fsspec.config

    (bucket := tmp_path / "s3" / "beam").mkdir(parents=True)
    [port] = free_ports(1)
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,  # so that no client can fall back to a public server
        "AWS_ACCESS_KEY_ID": "shift",
        "AWS_SECRET_ACCESS_KEY": "not-a-real-key",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # fsspec has read the environment of this process already.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", "shift,not-a-real-key"]
    options += ["--config", "", "--cache-dir", tmp_path / "cache", "--dir-cache-time", "0"]
    with subprocess.Popen(["rclone", "serve", "s3", bucket.parent, *options]) as server:
        try:
            wait_for(lambda: _listens(port) or server.poll() is not None)
            yield bucket
        finally:
            server.kill()
