"""The modules that steer the three devices. daqmill's sources read their data.

If a module's process is killed, its device goes on taking data. daqmill then makes the module
again, and calls `configure` and `start` with `run.resumed` set. They must leave the device alone.
"""

import socket
from typing import Annotated

from pydantic import Field

from daqmill import RunError
from daqmill.modules import Host, command

Pixel = Annotated[int, Field(ge=0, le=255)]


def ask(address: str, request: str) -> str:
    """Send one line to a control port, and return the answer. Put your own protocol here."""
    name, port = address.split(":")
    try:
        with socket.create_connection((name, int(port)), timeout=5) as link:
            link.sendall(f"{request}\n".encode())
            status, _, answer = link.makefile().readline().strip().partition(" ")
    except OSError as error:
        raise RunError(f"the device at {address} does not answer: {error}") from None
    if status != "ok":
        raise RunError(f"the device at {address} has refused {request!r}: {answer}")
    return answer


class TriggerUnit:
    """The trigger unit, which triggers when a scintillator's pulse reaches `threshold` mV."""

    def __init__(self, host: Host, *, address: str, threshold: Annotated[int, Field(ge=0)]):
        self.host, self.address, self.threshold = host, address, threshold
        host.every("1 s", self.read_scaler)

    def configure(self, run):
        if not run.resumed:
            ask(self.address, "stop")  # It may still be running, if the last run was abandoned.
            ask(self.address, f"threshold {self.threshold}")

    def start(self, run):
        if not run.resumed:
            ask(self.address, f"start {run.number}")

    def stop(self, run):
        ask(self.address, "stop")
        self.read_scaler()

    def read_scaler(self):
        try:
            self.host.publish(triggers=int(ask(self.address, "scaler")))
        except RunError:
            self.host.publish(triggers=None)  # A reading that is missed need not end the run.


class StripDetector:
    """The strip detector, which is read out on each trigger."""

    def __init__(self, *, address: str):
        self.address = address

    def start(self, run):
        if not run.resumed:
            ask(self.address, "start")

    def stop(self, run):
        ask(self.address, "stop")


class PixelPlane:
    """The Timepix3 plane, which sends every hit while its shutter is open."""

    def __init__(self, *, address: str):
        self.address = address

    def start(self, run):
        if not run.resumed:
            ask(self.address, "start")

    def stop(self, run):
        ask(self.address, "stop")

    @command
    def mask(self, x: Pixel, y: Pixel):
        """Switch a pixel off, and return the number of pixels that are off."""
        return int(ask(self.address, f"mask {x} {y}"))
