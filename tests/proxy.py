"""A TCP proxy on loopback that emulates a link with a limited rate and a delay."""

import asyncio
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

READ_BYTES = 1 << 20


@dataclass
class Link:
    """One direction of the link, which all connections share."""

    bytes_per_second: float
    delay_seconds: float
    free_time: float = 0.0

    async def forward_data(self, reader, writer, first_packets):
        loop, packets = asyncio.get_running_loop(), asyncio.Queue()
        packet_bytes = int(min(max(self.bytes_per_second / 500, 1024), READ_BYTES))

        async def deliver_packets():
            with suppress(ConnectionError):
                while packet := await packets.get():
                    await asyncio.sleep(packet[0] - loop.time())
                    writer.write(packet[1])
                    await writer.drain()
            writer.close()

        delivery = asyncio.create_task(deliver_packets())
        with suppress(ConnectionError):
            while data := await reader.read(packet_bytes):
                if not first_packets:
                    first_packets.append(data)
                self.free_time = max(self.free_time, loop.time()) + len(data) / self.bytes_per_second
                packets.put_nowait((self.free_time + self.delay_seconds, data))
                # Reading ahead by 10 ms keeps the link busy despite coarse timers.
                await asyncio.sleep(self.free_time - loop.time() - 0.01)
        packets.put_nowait(None)
        await delivery


@dataclass
class Proxy:
    address: str = ""
    first_packets: list = field(default_factory=list)
    """For each connection, a list with the first bytes that its client sent."""


@contextmanager
def run_proxy(server_address, bytes_per_second=1e12, round_trip_seconds=0.0):
    """Forwards a free port to `server_address`, with `bytes_per_second` in each direction."""
    uplink, downlink = (Link(bytes_per_second, round_trip_seconds / 2) for _ in range(2))
    proxy, is_listening, stop_event = Proxy(), threading.Event(), threading.Event()

    async def forward_connection(client_reader, client_writer):
        proxy.first_packets.append(first_packets := [])
        reader, writer = await asyncio.open_connection(*server_address.split(":"), limit=READ_BYTES)
        try:
            with suppress(asyncio.CancelledError):
                await asyncio.gather(
                    uplink.forward_data(client_reader, writer, first_packets),
                    downlink.forward_data(reader, client_writer, []),
                )
        finally:
            writer.transport.abort()
            client_writer.transport.abort()

    async def serve_connections():
        listener = await asyncio.start_server(forward_connection, "127.0.0.1", 0, limit=READ_BYTES)
        proxy.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        is_listening.set()
        await asyncio.to_thread(stop_event.wait)
        listener.close()

    thread = threading.Thread(target=asyncio.run, args=(serve_connections(),))
    thread.start()
    try:
        assert is_listening.wait(60)
        yield proxy
    finally:
        stop_event.set()
        thread.join()
