"""The soak test's clients. Some finish their requests, and some leave at one stage or another."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress

# By path: how often it is chosen. Only `/leaving` is abandoned, so the others' counts are exact.
MIX = {"/slots": 4, "/local": 3, "/rate": 4, "/keys": 3, "/leaving": 4}
STAGES = ("connected", "half a head", "half a body", "sent", "head read", "some body read")


async def _whole(port: int, path: str) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        body = b"x" * random.choice((0, 0, 5000))
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: a\r\nx-key: {random.randrange(1 << 40)}\r\n"
        writer.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        status = int((await reader.readuntil(b"\r\n")).split()[1])
        with suppress(OSError):
            await reader.read()
        return status
    finally:
        writer.close()


async def _leave(port: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    stage = random.choice(STAGES)
    request = b"POST /leaving HTTP/1.1\r\nhost: a\r\ncontent-length: 4000\r\n\r\n" + b"x" * 4000
    try:
        writer.write(request[: {"connected": 0, "half a head": 20, "half a body": 2000}.get(stage)])
        if stage in STAGES[-2:]:
            await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(random.uniform(0, 0.03 if stage != "head read" else 0))
    finally:
        writer.transport.abort()


async def client(ports: list[int], until: float, seen: Counter[tuple[int, str, int]]) -> None:
    """Counts what it gets by replica, path and status. 0 stands for no answer."""
    while time.monotonic() < until:
        replica, [path] = random.randrange(len(ports)), random.choices(list(MIX), list(MIX.values()))
        try:
            async with asyncio.timeout(20):
                if path == "/leaving":
                    await _leave(ports[replica])
                else:
                    status = await _whole(ports[replica], path)
                    seen[replica, path, status] += 1
        except (OSError, asyncio.IncompleteReadError):
            seen[replica, path, 0] += path != "/leaving"
        await asyncio.sleep(0.02)
