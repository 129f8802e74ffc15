"""The simulated Timepix3 plane. It knows of no trigger, and sends all its hits as raw TPX3 data."""

import struct
import time

import beam
from instrument import Instrument


def pixel_word(fine_ticks: int, x: int, y: int, tot: int) -> int:
    coarse, fine = -(-fine_ticks // 16) % 2**30, -fine_ticks % 16
    address = x // 2 << 9 | y // 4 << 3 | x % 2 << 2 | y % 4
    return 0xB << 60 | address << 44 | coarse % 2**14 << 30 | tot << 20 | fine << 16 | coarse >> 14


def global_time_words(ticks: int) -> list[int]:
    return [0x44 << 56 | ticks % 2**32 << 16, 0x45 << 56 | ticks >> 32 << 16]


class PixelPlane(Instrument):
    """A plane that takes data from the moment when the trigger unit zeroes its clock."""

    name = "plane"

    def __init__(self) -> None:
        self.armed, self.zero, self.masked = False, None, set()

    def on_start(self) -> None:
        self.armed, self.zero = True, None

    def on_zero(self, run: int, nanoseconds: int) -> None:
        self.run_number, self.zero, self.frames = run, nanoseconds, 0

    def on_stop(self) -> None:
        self.advance(unfinished=1)
        self.armed = False

    def on_mask(self, x: int, y: int) -> int:
        self.masked.add((x, y))
        return len(self.masked)

    def advance(self, unfinished: int = 0) -> None:
        if not self.armed or self.zero is None:
            return
        due = int((time.monotonic_ns() - self.zero) / 1e9 / beam.FRAME_SECONDS) + unfinished
        while self.frames < due:
            hits = beam.pixels(self.run_number, self.frames)
            words = global_time_words(self.frames * beam.FRAME_TICKS)
            words += [pixel_word(*hit) for hit in hits if hit[1:3] not in self.masked]
            self.send(struct.pack(f"<4sBBH{len(words)}Q", b"TPX3", 0, 0, 8 * len(words), *words))
            self.frames += 1


if __name__ == "__main__":
    PixelPlane().run()
