"""The simulated strip detector. It has no clock, and sends 16 bits of each trigger's number."""

import struct

import beam
from instrument import Instrument


class StripDetector(Instrument):
    """A detector that misses every trigger which comes before its start or after its stop."""

    name = "strips"
    armed = False

    def on_start(self) -> None:
        self.armed = True

    def on_stop(self) -> None:
        self.armed = False

    def on_triggers(self, *values: int) -> None:
        """Each trigger comes as its number, and the position and amplitude of its particle."""
        if self.armed:
            records = (
                struct.pack("<HHH", number % 2**16, strip, adc)
                for number, x, amplitude in zip(*(values[i::3] for i in range(3)), strict=True)
                for strip, adc in beam.strips(x, amplitude)
            )
            self.send(b"".join(records))


if __name__ == "__main__":
    StripDetector().run()
