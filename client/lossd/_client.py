"""The synchronous and the asynchronous client."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack, cast

from lossd import _requests
from lossd._fit import Fit, FitOptions, build_fit_call
from lossd._options import MatlabOptions, Options
from lossd._predict import Prediction, PredictOptions, build_predict_call
from lossd._progress import open_progress_reporter
from lossd._protocol.credentials import TLS, Pem, parse_endpoint
from lossd._protocol.message import TensorMessage
from lossd._requests import PreparedCall, check_timeout
from lossd._results import GradientCheck, Info, Result
from lossd._transport.background import get_background_loop, start_task
from lossd._utils.buffer_pool import BufferPool
from lossd._utils.device_arrays import DeviceArray
from lossd._utils.fork import cache_per_process

if TYPE_CHECKING:
    from lossd._transport.remote import RemoteTransport

DEFAULT_TIMEOUT_SECONDS = 300.0
MAX_THREADS = 64

_submit_buffers = BufferPool()


class Transport(Protocol):
    """Sends calls to an engine. Implementations are thread-safe and picklable."""

    last_transport: str | None

    def send_request(self, call: PreparedCall[Any]) -> TensorMessage: ...

    def scale_gradient(self, gradient: DeviceArray, scales: DeviceArray) -> bool:
        """Multiplies equal parts of `gradient` by `scales` in place. Returns False if it cannot."""

    def copy_without_secrets(self) -> Self: ...

    def close(self) -> None: ...


class BaseClient:
    """The connection settings that `Client` and `AsyncClient` share."""

    _transport: Transport
    address = ""
    """HOST:PORT, or a comma-separated list of them. Empty for a `LocalClient`."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        tls: TLS | Pem | bool | None = None,
        timeout: float | None = None,
        shared_memory: bool = True,
        allow_cleartext_token: bool = False,
    ) -> None:
        """Validates the connection settings. The first call connects.

        Args:
            address: HOST:PORT, or a list of replicas. Default: $LOSSD_ADDRESS, else localhost:50051.
            token: A bearer token. Default, if `address` is None: $LOSSD_TOKEN.
            tls: True for a public certificate authority, the PEM file of a private one, or a `lossd.TLS`.
                Default, if `address` is None: the LOSSD_TLS* environment variables.
            timeout: Seconds for each call, including retries. Default: 300.
            shared_memory: False selects gRPC even for a server on this host.
            allow_cleartext_token: Permits sending the token to a non-loopback address without TLS.

        Raises:
            InvalidInput: A setting is invalid, or a PEM file cannot be read.
        """
        # Imported here so that a LocalClient does not load gRPC.
        from lossd._transport.remote import RemoteTransport

        endpoint = parse_endpoint(address, token, tls, allow_cleartext_token)
        timeout = DEFAULT_TIMEOUT_SECONDS if timeout is None else check_timeout(timeout)
        self.address = str(endpoint)
        self._transport = RemoteTransport(endpoint, timeout, shared_memory)

    @property
    def last_transport(self) -> str | None:
        """The latest evaluation's transport: "device_memory", "shared_memory", "grpc" or "local".

        It is None until a remote client has completed one.
        """
        return self._transport.last_transport

    def _copy_without_secrets(self) -> Self:
        """Returns a copy that reads its token and private key from the environment when it connects."""
        client = copy(self)
        client._transport = self._transport.copy_without_secrets()
        return client

    def _start_call[T](self, call: PreparedCall[T], *, has_user_callbacks: bool = True) -> Future[T]:
        """Sends `call` in the background. Its timeout starts now."""
        # The future is never marked as running, so that it can be cancelled until the call ends.
        future: Future[T] = Future()
        call.future = future
        stream_context = _capture_stream(call)

        def finish_call(get_response: Callable[[], TensorMessage]) -> None:
            with suppress(InvalidStateError), stream_context:
                try:
                    if not future.cancelled():
                        future.set_result(call.finish_call(get_response()))
                except Exception as error:
                    future.set_exception(error)

        if not self.address:
            _get_executor().submit(finish_call, partial(self._transport.send_request, call))
            return future
        transport = cast("RemoteTransport", self._transport)
        if call.has_device_arrays:
            # Copies on a GPU block, and depend on the thread's current stream.
            deadline = transport.create_deadline(call)
            _get_executor().submit(finish_call, partial(transport.send_request, call, deadline))
            return future

        def on_response(task: asyncio.Task[TensorMessage]) -> None:
            task.exception()  # The error of a cancelled call is not to be logged as unretrieved.
            if has_user_callbacks:
                # They may block, or wait for another background call.
                with suppress(RuntimeError):  # The interpreter is exiting.
                    _get_executor().submit(finish_call, task.result)
                    return
            finish_call(task.result)

        deadline = transport.create_deadline(call, get_background_loop())
        exit_deadline = deadline.expires_at if has_user_callbacks else None
        start_task(transport.send_in_background(call, deadline), on_response, exit_deadline=exit_deadline)
        return future

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})" if self.address else f"{type(self).__name__}()"


class Client(BaseClient):
    """A client of a lossd server. It is thread-safe, fork-safe and picklable.

    Every call can raise `InvalidInput`, `Unavailable`, `Overloaded`, `DeadlineExceeded` or `Unauthenticated`.

    Example:
        >>> with lossd.Client() as client:
        ...     client.evaluate([[3.0, 0.0]], [1], loss="svm").loss
        4.0
    """

    def evaluate(self, scores: Any, labels: Any, **options: Unpack[Options]) -> Result:
        """Computes a loss and, on request, its gradient, metrics and predictions.

        Args:
            scores: Logits of shape (N, D, ...), or features of shape (..., F) if there is a `head`.
            labels: Class indices from 0, or multi-label targets or soft labels of the scores' shape.
            **options: See `Options`.

        Returns:
            A `Result`.

        Raises:
            InvalidInput: An argument is invalid, or an option is unknown or has no effect.

        Example:
            >>> client.evaluate([[0.0, 0.0]], [1], gradient=True).dzdx.tolist()
            [[0.5, -0.5]]
        """
        return self._send_call(_requests.build_evaluate_call(scores, labels, options))

    def submit(self, scores: Any, labels: Any, **options: Unpack[Options]) -> Future[Result]:
        """Starts `evaluate` in the background. It copies the arrays, so the caller may modify them at once.

        Args:
            scores: As for `evaluate`.
            labels: As for `evaluate`.
            **options: See `Options`.

        Returns:
            A future of the `Result`, or of the server's error. Cancelling it cancels the call.

        Raises:
            InvalidInput: An argument has the wrong type, or an option is unknown.

        Example:
            >>> futures = [client.submit([[3.0, 0.0]], [label], loss="svm") for label in (0, 1)]
            >>> sum(future.result() for future in futures).loss
            2.0
        """
        call = _requests.build_evaluate_call(scores, labels, options)
        arrays = call.request.arrays
        arrays.update({name: _copy_argument(array) for name, array in arrays.items()})
        return self._start_call(call)

    def predict(self, scores: Any, **options: Unpack[PredictOptions]) -> Prediction:
        """Computes the best classes and their log-probabilities and, on request, entropy and probabilities.

        Args:
            scores: Logits of shape (N, D, ...), or features of shape (..., F) if there is a `head`.
            **options: See `PredictOptions`.

        Returns:
            A `Prediction`.

        Raises:
            InvalidInput: An argument is invalid, or an option is unknown or has no effect.

        Example:
            >>> client.predict([[1.0, 3.0, 2.0]], top_k=2).indices.tolist()
            [[1, 2]]
        """
        return self._send_call(build_predict_call(scores, options))

    def vl_nnloss(self, x: Any, c: Any, dzdy: Any = None, **options: Unpack[MatlabOptions]) -> Any:
        """Computes a loss or its gradient as MatConvNet's `vl_nnloss` does.

        Args:
            x: Scores of shape H×W×D×N.
            c: Class indices from 1, or attributes of −1 and +1. A label of 0 is ignored.
            dzdy: The upstream gradient.
            **options: `loss`, `instance_weights`, `top_k`, `threshold`, `margin` and `timeout`.

        Returns:
            The summed loss or, if `dzdy` is given, the gradient with respect to `x`.

        Raises:
            InvalidInput: An argument is invalid, or an option is unknown or has no effect.

        Example:
            >>> client.vl_nnloss([[[3.0, 0.0]]], [2], loss="mshinge")
            4.0
        """
        return self._send_call(_requests.build_vl_nnloss_call(x, c, dzdy, options))

    def fit(self, features: Any, labels: Any, **options: Unpack[FitOptions]) -> Fit:
        """Trains a linear classifier that minimises the mean loss plus the L1 and L2 penalties.

        Args:
            features: An array of shape (N, F).
            labels: Class indices of shape (N,), or multi-label targets or soft labels of shape (N, D).
            **options: See `FitOptions`.

        Returns:
            A `Fit` with the trained head and the history of the epochs.

        Raises:
            InvalidInput: An argument is invalid, or the given `learning_rate` diverges.

        Warns:
            ConvergenceWarning: The solver ended before it converged.

        Example:
            >>> client.fit([[-1.0], [1.0]], [0, 1], l2=0.01, progress=False).history[-1].error
            0.0
        """
        with open_progress_reporter(options.get("progress")) as reporter:
            return self._send_call(build_fit_call(features, labels, options, reporter))

    def gradient_check(self, scores: Any, labels: Any, **options: Unpack[Options]) -> GradientCheck:
        """Compares the gradients of `evaluate` with central finite differences, in float64.

        Args:
            scores: As for `evaluate`.
            labels: As for `evaluate`.
            **options: See `Options`.

        Returns:
            A `GradientCheck`.

        Raises:
            InvalidInput: An argument is invalid, or an option is unknown or has no effect.

        Example:
            >>> client.gradient_check([[3.0, 0.0]], [1]).ok
            True
        """
        return self._send_call(_requests.build_gradient_check_call(scores, labels, options))

    def info(self, *, timeout: float | None = None) -> Info:
        """Fetches the server's version, devices, losses, limits and notes.

        Args:
            timeout: Seconds for this call. Default: the client's timeout.

        Returns:
            An `Info`.

        Example:
            >>> "softmaxlog" in client.info().losses
            True
        """
        return self._send_call(_requests.build_info_call(timeout))

    def close(self) -> None:
        """Closes the connection once its active calls have ended. A later call reconnects."""
        self._transport.close()

    def _send_call[T](self, call: PreparedCall[T]) -> T:
        return call.finish_call(self._transport.send_request(call))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """`Client` for asyncio. Cancelling a task cancels its call on the server.

    The arrays are not copied, so they must not be modified until the call has ended.

    Example:
        >>> async def compute_loss():
        ...     async with lossd.AsyncClient() as client:
        ...         return (await client.evaluate([[3.0, 0.0]], [1], loss="svm")).loss
        >>> asyncio.run(compute_loss())
        4.0
    """

    async def evaluate(self, scores: Any, labels: Any, **options: Unpack[Options]) -> Result:
        """See `Client.evaluate`."""
        return await self._send_call(_requests.build_evaluate_call(scores, labels, options))

    async def predict(self, scores: Any, **options: Unpack[PredictOptions]) -> Prediction:
        """See `Client.predict`."""
        return await self._send_call(build_predict_call(scores, options))

    async def vl_nnloss(self, x: Any, c: Any, dzdy: Any = None, **options: Unpack[MatlabOptions]) -> Any:
        """See `Client.vl_nnloss`."""
        return await self._send_call(_requests.build_vl_nnloss_call(x, c, dzdy, options))

    async def fit(self, features: Any, labels: Any, **options: Unpack[FitOptions]) -> Fit:
        """See `Client.fit`."""
        with open_progress_reporter(options.get("progress")) as reporter:
            return await self._send_call(build_fit_call(features, labels, options, reporter))

    async def gradient_check(self, scores: Any, labels: Any, **options: Unpack[Options]) -> GradientCheck:
        """See `Client.gradient_check`."""
        return await self._send_call(_requests.build_gradient_check_call(scores, labels, options))

    async def info(self, *, timeout: float | None = None) -> Info:
        """See `Client.info`."""
        return await self._send_call(_requests.build_info_call(timeout))

    async def close(self) -> None:
        """See `Client.close`."""
        await asyncio.to_thread(self._transport.close)

    async def _send_call[T](self, call: PreparedCall[T]) -> T:
        return await asyncio.wrap_future(self._start_call(call, has_user_callbacks=False))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()


def _copy_argument(array: Any) -> Any:
    if isinstance(array, DeviceArray):
        return replace(array, value=array.library.copy_array(array.value))
    return _submit_buffers.copy(array)


def _capture_stream(call: PreparedCall[Any]) -> AbstractContextManager[Any]:
    """Returns a context in which a background thread uses the caller's CUDA stream, if the call has one."""
    for array in call.request.arrays.values():
        if isinstance(array, DeviceArray):
            return array.library.capture_stream(array.device_index)
    return nullcontext()


@cache_per_process
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "lossd-call")
