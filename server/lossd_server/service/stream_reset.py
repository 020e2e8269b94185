"""Resets a gRPC stream from the server side, for which grpc.aio has no API.

A status would be queued behind the response that a stalled client does not read, which would keep that
response in memory indefinitely. gRPC cancels a call that is no longer referenced, and only two tasks
reference it: the handler, and its parent, which waits for the stream to close.
"""

import asyncio
import logging
import weakref
from typing import Any

logger = logging.getLogger(__name__)

_PARENT_COROUTINE_NAME = "_schedule_rpc_coro"
"""Private to grpcio. tests/service/test_stream_reset.py fails if it changes."""


class _Task(asyncio.Task[Any]):
    parent: "weakref.ref[asyncio.Task[Any]] | None" = None


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> _Task:
    task = _Task(coroutine, loop=loop, **options)
    if parent := asyncio.current_task(loop):
        task.parent = weakref.ref(parent)
    return task


def enable_stream_reset() -> None:
    """Makes the running loop record each task's parent. Call it before the gRPC server starts."""
    asyncio.get_running_loop().set_task_factory(_create_task)


def reset_stream(handler_task: Any) -> bool:
    """Cancels the parent of `handler_task`. If that succeeds, the handler must end without a status."""
    parent = handler_task.parent and handler_task.parent()
    if not parent or parent.done():
        return False
    if parent.get_coro().__qualname__ != _PARENT_COROUTINE_NAME:
        logger.error("this grpcio version cannot reset streams, so a stalled client retains its response")
        return False
    return parent.cancel()
