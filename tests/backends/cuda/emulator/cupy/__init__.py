"""CuPy's arrays on host memory. As in CuPy, they neither convert to NumPy's nor mix with them implicitly."""

import ctypes
from math import prod
from types import SimpleNamespace

import numpy as np

from cupy import cuda

IS_EMULATED = True


class _ArrayOwner:
    def __init__(self, interface, owner):
        self.__array_interface__, self.owner = interface, owner


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None):
        dtype, shape = (
            np.dtype(dtype),
            tuple(np.atleast_1d(shape).astype(int).tolist()) if shape != () else (),
        )
        size = prod(shape) * dtype.itemsize
        pointer = memptr or cuda.allocate(size)
        self._memory = pointer.mem
        self._array = np.ndarray(shape, dtype, (ctypes.c_uint8 * max(size, 1)).from_address(pointer.ptr))

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._array.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return cuda.Device(self._memory.device_id)

    @property
    def flags(self):
        flags = self._array.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def get(self, order="C"):
        cuda.get_current_stream().synchronize()
        return self._array.copy(order)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self._array)

    def __getitem__(self, index):
        return _call(np.ndarray.__getitem__, self, index)

    def __setitem__(self, index, value):
        _call(np.ndarray.__setitem__, self, index, value)

    def __getattr__(self, name):
        if name.startswith("_") or name in ("ctypes", "flat"):
            raise AttributeError(name)
        value = getattr(self._array, name)
        if callable(value):
            return lambda *arguments, **options: _call(getattr(np.ndarray, name), self, *arguments, **options)
        return _wrap(value, [self]) if isinstance(value, np.ndarray) else value

    def __dlpack__(self, **options):
        # Unlike NumPy's, CuPy's capsule keeps the allocation alive.
        return np.asarray(_ArrayOwner(self._array.__array_interface__, self)).__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _call(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function, types, arguments, options):
        return _call(function, *arguments, **options)


def _wrap(value, inputs):
    """A view of one of `inputs` keeps its memory. Anything else is copied into new memory."""
    if isinstance(value, tuple):
        return tuple(_wrap(each, inputs) for each in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    value = np.asarray(value)
    for source in inputs:
        if value is source._array or np.may_share_memory(value, source._array):
            view = object.__new__(ndarray)
            view._array, view._memory = value, source._memory
            return view
    order = np.argsort([-stride for stride in value.strides], kind="stable")
    copy = ndarray(value.transpose(order).shape, value.dtype)
    copy._array = copy._array.transpose(np.argsort(order))
    copy._array[...] = value
    return copy


def _unwrap(value, inputs):
    if isinstance(value, ndarray):
        inputs.append(value)
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was passed beside CuPy's")
    return type(value)(_unwrap(each, inputs) for each in value) if type(value) in (tuple, list) else value


def _call(function, *arguments, **options):
    inputs = []
    options = {name: _unwrap(value, inputs) for name, value in options.items()}
    return _wrap(function(*_unwrap(arguments, inputs), **options), inputs)


def array(values, dtype=None, blocking=True):
    return _wrap(np.array(values, dtype), [])


asarray = array
empty = ndarray


def from_dlpack(source):
    """Takes a capsule or an array, on the host, without a copy."""
    import ml_dtypes
    import torch

    tensor = torch.from_dlpack(source)
    is_bfloat16 = tensor.dtype == torch.bfloat16
    view = object.__new__(ndarray)
    view._array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()
    view._memory = cuda.UnownedMemory(tensor.data_ptr(), 0, tensor, 0)
    return view


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    function = getattr(np, name)
    return lambda *arguments, **options: _call(function, *arguments, **options)
