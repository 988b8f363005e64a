"""A TCP relay that makes a server seem far away. The kernel's netem is missing from many virtual machines."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager

CHUNK_BYTES = 1 << 20


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, seconds: float) -> None:
    while chunk := await source.read(CHUNK_BYTES):
        await asyncio.sleep(seconds)
        sink.write(chunk)
    sink.close()


def serve(listener: socket.socket, target: tuple[str, int], seconds: float) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(*target)
        ways = carry(from_client, to_server, seconds / 2), carry(from_server, to_client, seconds / 2)
        await asyncio.gather(*ways, return_exceptions=True)

    async def run() -> None:
        await (await asyncio.start_server(relay, sock=listener)).serve_forever()

    asyncio.run(run())


@contextmanager
def far_away(host: str, port: int, seconds: float) -> Iterator[int]:
    """Gives another port of `host`, through which a round trip takes at least `seconds` longer."""
    with socket.create_server((host, 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener, (host, port), seconds))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
