"""Prepares the same `evaluate` call through each user-facing interface, for timing."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save_file

import lossd
from benchmarks import pytorch
from benchmarks.data import MULTI_LABEL_LOSSES
from lossd.jax import remote_loss
from lossd.torch import RemoteLoss
from lossd_server import LocalClient
from tests.servers import Server, run_server

type TimedCall = Callable[[], tuple[Any, Any]]
"""Returns (loss, dzdx). Either is None if the interface does not return it."""


class Interfaces:
    """A client for each interface. The remote ones share one server."""

    NAMES = "local", "vl_nnloss", "shared", "tcp", "asyncio", "torch", "jax", "command"

    def __init__(self, server: Server, stack: ExitStack) -> None:
        self.server = server
        self._clients = {
            "local": LocalClient("cpu"),
            "shared": stack.enter_context(lossd.Client(server.address)),
            "tcp": stack.enter_context(lossd.Client(server.address, shared_memory=False)),
        }
        self._async_client = lossd.AsyncClient(server.address)
        self._runner = stack.enter_context(asyncio.Runner())
        self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def prepare_call(self, name: str, scores: Any, labels: Any, **options: Any) -> TimedCall | None:
        """Returns the call through the interface `name`, or None if it does not support the arguments."""
        if client := self._clients.get(name):
            return lambda: _unpack_result(client.evaluate(scores, labels, **options))
        prepare = {
            "vl_nnloss": self._prepare_vl_nnloss,
            "asyncio": self._prepare_asyncio,
            "torch": self._prepare_torch,
            "jax": self._prepare_jax,
            "command": self._prepare_command,
        }[name]
        return prepare(scores, labels, **options)

    def _prepare_asyncio(self, scores: Any, labels: Any, **options: Any) -> TimedCall:
        run_coroutine = self._runner.get_loop().run_until_complete
        return lambda: _unpack_result(run_coroutine(self._async_client.evaluate(scores, labels, **options)))

    def _prepare_vl_nnloss(
        self, scores: Any, labels: Any, *, loss: str, gradient: bool, **unsupported: Any
    ) -> TimedCall | None:
        if unsupported or labels.min() < 0 or (labels % 1).any():
            return None
        if loss in MULTI_LABEL_LOSSES:
            matlab_labels = (2 * labels - 1).astype(labels.dtype)
        else:
            matlab_labels = labels[:, None] + 1
        x, c = _view_as_matlab_4d(scores), _view_as_matlab_4d(matlab_labels)
        vl_nnloss = self._clients["local"].vl_nnloss
        if gradient:
            return lambda: (None, vl_nnloss(x, c, 1 / c.size, loss=loss).T.reshape(scores.shape))
        return lambda: (vl_nnloss(x, c, loss=loss) / c.size, None)

    def _prepare_torch(self, scores: Any, labels: Any, *, gradient: bool, **options: Any) -> TimedCall:
        criterion = pytorch.add_backward_pass(RemoteLoss(self._clients["shared"], **options), gradient)
        return partial(criterion, pytorch.to_tensor(scores), pytorch.to_tensor(labels))

    def _prepare_jax(self, scores: Any, labels: Any, *, gradient: bool, **options: Any) -> TimedCall | None:
        if scores.itemsize == 8 or {"metrics", "predictions", "reduction"} & set(options):
            return None
        loss = remote_loss(self._clients["shared"], **options)
        step = jax.jit(jax.value_and_grad(loss) if gradient else lambda *batch: (loss(*batch), None))
        batch = jax.numpy.asarray(scores), jax.numpy.asarray(labels)
        return lambda: jax.block_until_ready(step(*batch))

    def _prepare_command(
        self, scores: Any, labels: Any, *, loss: str, gradient: bool, **unsupported: Any
    ) -> TimedCall | None:
        if unsupported:
            return None
        path = self._directory / "batch.safetensors"
        save_file({"x": np.ascontiguousarray(scores), "c": np.ascontiguousarray(labels)}, path)
        command = [sys.executable, "-m", "lossd_server", "eval", f"{path}:x", f"{path}:c"]
        command += [f"--loss={loss}", "--json"]
        if gradient:
            command.append(f"--dzdx={self._directory / 'dzdx.safetensors'}")
        return lambda: (json.loads(subprocess.check_output(command))["loss"], None)


def _view_as_matlab_4d(array: np.ndarray) -> np.ndarray:
    """Views an array of shape (N, D, ...) as (H, W, D, N)."""
    return np.expand_dims(array, tuple(range(array.ndim, 4))).T


def _unpack_result(result: lossd.Result) -> tuple[Any, Any]:
    return result.loss, result.dzdx


@contextmanager
def open_interfaces() -> Iterator[Interfaces]:
    with run_server() as server, ExitStack() as stack:
        yield Interfaces(server, stack)
