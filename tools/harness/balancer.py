"""A TCP balancer: `python balancer.py PORT HOST...` gives each connection to the next live host."""

import asyncio
import itertools
import sys
from contextlib import closing, suppress

# A host on the same switch answers far sooner, unless it has vanished.
_CONNECT_SECONDS = 0.3


async def _copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _serve(port, hosts):
    turns = itertools.cycle(hosts)

    async def connect(reader, writer):
        for host in [next(turns), *hosts]:
            with suppress(OSError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    answers, requests = await asyncio.open_connection(host, port)
                await asyncio.gather(_copy(reader, requests), _copy(answers, writer))
                break
        writer.close()

    await (await asyncio.start_server(connect, "0.0.0.0", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), sys.argv[2:]))
