"""How closely the limits that depend on time do what they say, over sockets."""

import asyncio
import statistics
import time
from contextlib import suppress
from dataclasses import replace

from measure import configs
from measure.configs import Site
from measure.processes import free_port
from measure.workloads import PLAIN

SERVICE_SECONDS = 0.05


async def _bandwidth(port: int) -> str:
    async def download(until: float) -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET /large HTTP/1.1\r\nhost: a\r\nx-api-key: k\r\n\r\n" * 20)
        size = 0
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                while piece := await reader.read(1 << 16):
                    size += len(piece)
        writer.close()
        return size

    until = asyncio.get_running_loop().time() + 10
    total = sum(await asyncio.gather(*(download(until) for _ in range(4))))
    return f"| `bandwidth: 1MB/s`, four downloads for 10 s | {total / 1e7:.3f} MB/s |"


class _Upstream:
    """So many workers, and one queue."""

    def __init__(self) -> None:
        self.free_at: list[float] = []

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n"):
                self.free_at.sort()
                self.free_at[0] = max(self.free_at[0], time.monotonic()) + SERVICE_SECONDS
                await asyncio.sleep(self.free_at[0] - time.monotonic())
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")


async def _offer(port: int, per_second: float, seconds: float) -> list[float]:
    """The latency of each request that was admitted. Arrivals do not wait for answers."""
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    latencies: list[float] = []

    async def request() -> None:
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        started = time.monotonic()
        writer.write(b"HEAD / HTTP/1.1\r\nhost: a\r\n\r\n")
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204"):
            latencies.append(time.monotonic() - started)
        idle.append((reader, writer))

    began = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for number in range(int(per_second * seconds)):
            await asyncio.sleep(max(0, began + number / per_second - time.monotonic()))
            requests.create_task(request())
    for _, writer in idle:
        writer.close()
    return latencies


async def _auto(port: int, origin: int) -> str:
    upstream, rows = _Upstream(), []
    async with await asyncio.start_server(upstream.serve, "127.0.0.1", origin):
        for workers in (16, 8, 16):
            upstream.free_at = [time.monotonic()] * workers
            await _offer(port, 5 * 16 / SERVICE_SECONDS, 10)
            latencies = await _offer(port, 5 * 16 / SERVICE_SECONDS, 10)
            share, slowdown = (
                len(latencies) * SERVICE_SECONDS / (10 * workers),
                statistics.median(latencies) / SERVICE_SECONDS,
            )
            rows.append(
                f"| `concurrency: auto`, 10 s after the upstream gets {workers} workers | "
                f"{share:.0%} of its capacity, at {slowdown:.2f}× the unloaded median latency |"
            )
    return "\n".join(rows)


def report(site: Site) -> None:
    print("\n| case | result |\n|---|---|")
    with configs.proxy("sluicegate", replace(PLAIN, limits=("{ key: header.x-api-key, bandwidth: 1MB/s }",)), site) as (
        server,
        _,
    ):
        print(asyncio.run(_bandwidth(server.port)), flush=True)
    own_origin = replace(site, origin=free_port())
    with configs.proxy("sluicegate", replace(PLAIN, limits=("{ concurrency: auto }",)), own_origin) as (server, _):
        print(asyncio.run(_auto(server.port, own_origin.origin)), flush=True)
