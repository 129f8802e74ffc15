"""The simulated trigger unit. It sends the time, number and amplitude of each trigger."""

import socket
import struct
import time

import beam
from instrument import PORTS, Instrument


def signal(device: str, line: str) -> None:
    """This stands in for a cable to another device. Nothing happens if that is switched off."""
    try:
        with socket.create_connection(("127.0.0.1", PORTS[device][0])) as cable:
            cable.sendall(f"{line}\n".encode())
            cable.makefile().readline()
    except ConnectionError:
        pass


class TriggerUnit(Instrument):
    """A trigger unit that zeroes its own clock and the plane's when it starts."""

    name = "tlu"
    running, threshold, triggers = False, 0, 0

    def on_threshold(self, millivolts: int) -> None:
        if millivolts > 1000:
            raise ValueError("the threshold is at most 1000 mV")
        self.threshold = millivolts

    def on_start(self, run: int) -> None:
        self.running, self.run_number, self.frames, self.triggers = True, run, 0, 0
        self.zero = time.monotonic_ns()
        signal("plane", f"zero {run} {self.zero}")

    def on_stop(self) -> None:
        if self.running:
            self.running = False
            print(
                f"run {self.run_number}: {self.triggers} triggers "
                f"in {self.frames} frames at {self.threshold} mV",
                flush=True,
            )

    def on_scaler(self) -> int:
        return self.triggers

    def advance(self) -> None:
        if not self.running:
            return
        while self.frames + 1 <= (time.monotonic_ns() - self.zero) / 1e9 / beam.FRAME_SECONDS:
            seen = beam.particles(self.run_number, self.frames)
            records, pulses = [], []
            for tick, x, _, amplitude in seen[seen.amplitude >= self.threshold].tolist():
                records.append(struct.pack("<QIH", tick, self.triggers, amplitude))
                pulses.append(f"{self.triggers} {x} {amplitude}")
                self.triggers += 1
            self.send(b"".join(records))
            signal("strips", " ".join(["triggers", *pulses]))
            self.frames += 1


if __name__ == "__main__":
    TriggerUnit().run()
