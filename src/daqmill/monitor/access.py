"""Where the controller listens, and how its user's other commands get the token."""

import ipaddress
import os
import secrets
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
ADDRESS = f"{LOOPBACK}:8750"
URL = f"http://{ADDRESS}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def private_file(port: int, kind: str) -> Path:
    """A file about the controller on `port` of this host, in a directory private to the user."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "daqmill" / f"{os.uname().nodename}-{port}.{kind}"


def create_private(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(text)


def issue_token(port: int) -> str:
    token = secrets.token_urlsafe(16)
    create_private(private_file(port, "token"), token)
    return token


def find_token(host: str, port: int) -> str:
    """A token that was issued for loopback goes nowhere else."""
    token = os.environ.get("DAQMILL_TOKEN", "").strip()
    if not token and is_loopback(host):
        with suppress(FileNotFoundError):
            token = private_file(port, "token").read_text()
    return token
