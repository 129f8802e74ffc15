"""A network namespace of a test's own, with an address that is not loopback and leads nowhere."""

import shlex
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.harness.shifts import chromium_path

# This is from the range that is kept for documentation.
ADDRESS = "192.0.2.1"
_SETUP = f"ip link set lo up && ip address add {ADDRESS}/32 dev lo && echo ready && exec cat"


@dataclass(frozen=True)
class NetworkNamespace:
    """The way into a namespace, or else why none could be made."""

    refusal: str = ""
    enter: tuple[str, ...] = ()  # the words before a command that is to run inside
    chromium: Path | None = None  # a program that starts Chromium inside


@contextmanager
def network_namespace(folder):
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        yield NetworkNamespace(f"{', '.join(missing)} is not on the PATH")
        return
    arguments = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", _SETUP]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as holder:  # It ends with its input.
        if holder.stdout.readline() != "ready\n":
            yield NetworkNamespace(f"no network namespace may be made: {holder.stderr.read()}")
            return
        enter = ("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials")
        program = folder / "chromium"
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, chromium_path()])} "$@"\n')
        program.chmod(0o755)
        yield NetworkNamespace(enter=enter, chromium=program)
