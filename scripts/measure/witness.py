"""The soak test's upstream. It writes down when it worked on each request.

A line is `+ ID PATH TIME` when a request arrives, and `- ID PATH TIME` just before the last byte of
its response or when the proxy hangs up. Both fall inside the time that the proxy holds its slot.
"""

import asyncio
import itertools
import os
import random
import sys
import time
from contextlib import suppress

_numbers = itertools.count()


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, journal: int) -> None:
    head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
    path, name = head.split()[1], f"{os.getpid()}.{next(_numbers)}"
    os.write(journal, f"+ {name} {path} {time.monotonic()}\n".encode())
    try:
        if "content-length: " in head:
            await reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
        for part in (b"HTTP/1.1 200 OK\r\ncontent-length: 20001\r\n\r\n", b"x" * 20000):
            with suppress(TimeoutError):
                await asyncio.wait_for(reader.read(1), random.uniform(0.002, 0.02))
                raise ConnectionError
            writer.write(part)
    finally:
        os.write(journal, f"- {name} {path} {time.monotonic()}\n".encode())
    writer.write(b".")


async def _serve(port: int, journal: int) -> None:
    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                await _answer(reader, writer, journal)
        writer.close()

    server = await asyncio.start_server(connection, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)))
