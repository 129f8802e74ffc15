"""What the three simulated devices have in common: a control port and a data port."""

import asyncio
from contextlib import closing, suppress

from beam import FRAME_SECONDS

# These are the control port and the data port of each device.
PORTS = {"tlu": (8771, 8772), "strips": (8773, 8774), "plane": (8775, 8776)}


class Instrument:
    """A simulated device. The line `NAME 1 2` on its control port calls `on_NAME(1, 2)`."""

    name: str
    _output: asyncio.StreamWriter | None = None

    def send(self, data: bytes) -> None:
        """As with real hardware, the data are lost if nobody is connected."""
        if self._output and not self._output.is_closing():
            self._output.write(data)

    def advance(self) -> None:
        """Do what is due by now. This is called about once in each frame."""

    async def serve(self) -> None:
        control, data = PORTS[self.name]
        async with (
            await asyncio.start_server(self._answer, "127.0.0.1", control),
            await asyncio.start_server(self._connect, "127.0.0.1", data),
        ):
            print(f"{self.name} is ready", flush=True)
            while True:
                await asyncio.sleep(FRAME_SECONDS)
                self.advance()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            async for line in reader:
                try:
                    name, *numbers = line.decode().split()
                    answer = f"ok {getattr(self, f'on_{name}')(*map(int, numbers))}"
                except Exception as error:
                    answer = f"error {error}"
                writer.write(f"{answer}\n".encode())

    def _connect(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._output:
            self._output.close()
        self._output = writer

    def run(self) -> None:
        with suppress(KeyboardInterrupt):
            asyncio.run(self.serve())
