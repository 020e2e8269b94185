"""Balances calls over the replicas of a server, and keeps them off those that are down or frozen.

gRPC's `round_robin` policy keeps a frozen replica until a keepalive ping times out, which must take long on
a slow link, and its resolver backs off for up to 120 s. So each replica has its own channel here.
"""

import asyncio
import logging
import socket
import threading
from collections import deque
from itertools import count
from math import inf
from time import monotonic

from grpc import ChannelConnectivity

from lossd._errors import Unavailable
from lossd._protocol.address import Address
from lossd._protocol.credentials import Endpoint
from lossd._transport.background import run_in_thread, start_task
from lossd._transport.deadline import Deadline
from lossd._transport.grpc_channel import GrpcChannel, uses_proxy

logger = logging.getLogger("lossd")

MONITOR_INTERVAL_SECONDS = 0.1
MAX_IDLE_SECONDS = 5.0
"""The monitor stops this long after the last call has ended."""
MIN_RESOLVE_SECONDS, MAX_RESOLVE_SECONDS = 1.0, 10.0
"""The interval between resolutions, while a replica or a name is unavailable and otherwise."""
MIN_SILENCE_SECONDS, MAX_SILENCE_SECONDS = 0.5, 4.0
"""A replica is probed after this long without a response. The time doubles with each probe that succeeds."""
PROBE_TIMEOUT_SECONDS = 1.5
SELECT_TIMEOUT_SECONDS = 1.0


class ReplicaSet:
    """The channels to an endpoint. Thread-safe: only the monitor, on the background loop, replaces them."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        first, *others = endpoint.addresses
        # A proxy resolves the name itself.
        is_single = not others and (first.ip is not None or first.is_loopback or uses_proxy(endpoint))
        self.only_channel = GrpcChannel(endpoint, first) if is_single else None
        self._channels = [self.only_channel] if self.only_channel else []
        self._retired_channels: list[GrpcChannel] = []
        self._addresses_by_name: dict[Address, list[Address]] = {}
        self._resolve_error: str | None = None
        self._resolve_time = self._use_time = -inf
        self._call_counter = count()
        self._monitor_permit = deque([True])
        """Its atomic `pop` lets only one thread start the monitor."""
        self._is_closed = False

    async def select_channel(self, deadline: Deadline) -> GrpcChannel:
        """Returns the next connected replica, or any replica if all connections have failed."""
        if self.only_channel:
            return self.only_channel
        start_time = self._use_time = monotonic()
        while True:
            self._start_monitor()
            channels, is_connecting = self._channels, False
            first_index = next(self._call_counter)
            for offset in range(len(channels)):
                channel = channels[(first_index + offset) % len(channels)]
                if (state := channel.poll_state()) is ChannelConnectivity.READY:
                    return channel
                is_connecting |= state is not ChannelConnectivity.TRANSIENT_FAILURE
                next(self._call_counter)  # The successor must not get this replica's calls too.
            if channels and not is_connecting:
                return channel  # Its call fails with gRPC's reason.
            if not channels and self._resolve_error:
                raise Unavailable(self._resolve_error)
            if monotonic() > start_time + SELECT_TIMEOUT_SECONDS or deadline.remaining_seconds <= 0:
                raise Unavailable("no replica accepts a connection")
            await deadline.sleep(0.002)

    def close(self) -> list[threading.Thread]:
        """Closes all channels, and returns the threads that finish doing so."""
        self._is_closed = True
        return [channel.close() for channel in (*self._channels, *self._retired_channels)]

    def _start_monitor(self) -> None:
        try:
            if self._monitor_permit and self._monitor_permit.pop():
                start_task(self._monitor_replicas())
        except IndexError:
            pass

    async def _monitor_replicas(self) -> None:
        resolution: asyncio.Task[None] | None = None
        watchers: dict[Address, asyncio.Task[None]] = {}
        try:
            while not self._is_closed and monotonic() < self._use_time + MAX_IDLE_SECONDS:
                if (resolution is None or resolution.done()) and self._is_resolution_due():
                    resolution = asyncio.create_task(self._update_channels())
                for channel in self._channels:
                    if channel.address not in watchers or watchers[channel.address].done():
                        watchers[channel.address] = asyncio.create_task(self._watch_channel(channel))
                if any(channel.active_streams for channel in (*self._channels, *self._retired_channels)):
                    self._use_time = monotonic()
                for channel in self._retired_channels.copy():
                    if not channel.active_streams:
                        self._retired_channels.remove(channel)
                        channel.close()
                await asyncio.sleep(MONITOR_INTERVAL_SECONDS)
            if resolution:
                await resolution
        finally:
            for watcher in watchers.values():
                watcher.cancel()
            self._monitor_permit.append(True)

    def _is_resolution_due(self) -> bool:
        age = monotonic() - self._resolve_time
        if age < MIN_RESOLVE_SECONDS:
            return False
        return (
            age > MAX_RESOLVE_SECONDS
            or self._resolve_error is not None
            or any(channel.poll_state() is not ChannelConnectivity.READY for channel in self._channels)
        )

    async def _update_channels(self) -> None:
        """Resolves the names. One that fails keeps its previous addresses."""
        self._resolve_time, names, last_error = monotonic(), self._endpoint.addresses, None
        for name in names:
            try:
                resolved = [name] if name.ip else await run_in_thread(_resolve_name, name)
            except (OSError, UnicodeError) as error:
                last_error = f"the host name {name.host} cannot be resolved: {error}"
            else:
                # Each entry of a list is one replica.
                self._addresses_by_name[name] = resolved[:1] if len(names) > 1 else resolved
                self._set_addresses()
        self._resolve_error = last_error

    def _set_addresses(self) -> None:
        if self._is_closed:
            return
        previous = {channel.address: channel for channel in self._channels}
        addresses = dict.fromkeys(address for group in self._addresses_by_name.values() for address in group)
        self._channels = [
            previous.get(address) or GrpcChannel(self._endpoint, address) for address in addresses
        ]
        self._retired_channels += [channel for channel in previous.values() if channel not in self._channels]

    async def _watch_channel(self, channel: GrpcChannel) -> None:
        """Probes the replica whenever a call has long had no response. Ends once `channel` is replaced."""
        silence_start, max_silence = monotonic(), MIN_SILENCE_SECONDS
        while channel in self._channels:
            await asyncio.sleep(MONITOR_INTERVAL_SECONDS)
            # A call that has timed out counts too, or calls with short timeouts would never cause a probe.
            is_waiting = channel.active_streams or channel.request_time > channel.response_time
            if not is_waiting or channel.response_time > silence_start:
                silence_start, max_silence = monotonic(), MIN_SILENCE_SECONDS
            elif monotonic() > silence_start + max_silence:
                await self._replace_if_frozen(channel)
                silence_start, max_silence = monotonic(), min(2 * max_silence, MAX_SILENCE_SECONDS)

    async def _replace_if_frozen(self, channel: GrpcChannel) -> None:
        """Fails the calls on `channel` if its replica completes no handshake, while another one does.

        gRPC's core performs the handshake, so a busy server passes. A stopping one refuses the connection.
        """
        others = [
            other
            for other in self._channels
            if other is not channel and other.poll_state() is ChannelConnectivity.READY
        ]
        if not others or self._is_closed:
            return
        probes = [GrpcChannel(self._endpoint, candidate.address) for candidate in (channel, *others[:2])]
        try:
            end_time = monotonic() + PROBE_TIMEOUT_SECONDS
            while True:
                state, *other_states = [probe.poll_state() for probe in probes]
                if state not in (ChannelConnectivity.IDLE, ChannelConnectivity.CONNECTING):
                    return
                if monotonic() > end_time:
                    break
                await asyncio.sleep(0.02)
            if (
                ChannelConnectivity.READY in other_states
                and channel in self._channels
                and not self._is_closed
            ):
                logger.warning(
                    "the replica at %s does not respond, so calls go to the others", channel.address
                )
                # The probe is ready as soon as the replica resumes.
                self._channels = [probes[0] if item is channel else item for item in self._channels]
                probes[0] = channel
        finally:
            for probe in probes:
                probe.close()


def _resolve_name(name: Address) -> list[Address]:
    # IPv4 sorts first, and servers listen on it by default.
    records = sorted(socket.getaddrinfo(*name, type=socket.SOCK_STREAM))
    return [Address(str(socket_address[0]), name.port) for *_, socket_address in records]
