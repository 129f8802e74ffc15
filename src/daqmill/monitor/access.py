"""Where the controller listens, and how the other commands of the same user get its token."""

import hmac
import ipaddress
import os
import secrets
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
# The controller listens here by default, so that no other host reaches it unless the user says so.
ADDRESS = f"{LOOPBACK}:8750"
URL = f"http://{ADDRESS}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def link_key(token: str, path: str) -> str:
    """A key that lets its holder read this one path. The token cannot be found from it."""
    return hmac.digest(token.encode(), path.encode(errors="replace"), "sha256")[:16].hex()


def private_file(port: int, kind: str) -> Path:
    """A file about the controller on `port` of this host, in a directory private to the user."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "daqmill" / f"{os.uname().nodename}-{port}.{kind}"


def create_private(path: Path, text: str) -> None:
    """Write a file that only the user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch(0o600, exist_ok=False)
    path.write_text(text)


def issue_token(port: int) -> str:
    """Make a token for the controller on `port`, and store it where `find_token` looks."""
    token = secrets.token_urlsafe(16)
    create_private(private_file(port, "token"), token)
    return token


def find_token(host: str, port: int) -> str:
    """The token for a controller. One that was issued on this host is never sent to another."""
    token = os.environ.get("DAQMILL_TOKEN", "").strip()
    if not token and is_loopback(host):
        with suppress(FileNotFoundError):
            token = private_file(port, "token").read_text()
    return token
