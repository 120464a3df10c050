"""Stands in for CuPy in tests. It refuses to mix host and device arrays, and to copy to the host unasked."""

import functools
import operator
from types import SimpleNamespace

import card
import numpy as np

from cupy import cuda

__all__ = ["cuda"]
__version__ = "stand-in"


class OutOfMemoryError(MemoryError):
    pass


class _Allocation:
    def __init__(self, nbytes):
        card.unsafe_in_capture()
        if card.device.used + nbytes > card.TOTAL_BYTES:
            raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
        card.journal.append(("allocate", nbytes))
        self.block, self.owner = card.device.allocate(nbytes, self), card.current()


class ndarray:
    __array_ufunc__ = None

    def __init__(self, values, allocation):
        self._values, self._allocation = values, allocation
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        self.device = SimpleNamespace(id=allocation.owner)
        for name in ("shape", "dtype", "size", "nbytes", "itemsize", "ndim", "strides", "flags"):
            setattr(self, name, getattr(values, name))

    def _derived(self, values):
        """A view of this array's memory, or None if NumPy had to copy."""
        inside = isinstance(values, np.ndarray) and np.may_share_memory(values, self._allocation.block)
        return ndarray(values, self._allocation) if inside or values.size == 0 else None

    def _view(self, function, *arguments):
        view = self._derived(function(self._values, *arguments))
        return _compute(function, self, *arguments) if view is None else view

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, ndarray | np.ndarray | list) for part in parts):
            return _compute(operator.getitem, self, index)
        return self._view(operator.getitem, parts if ... in parts else (*parts, ...))

    def __setitem__(self, index, values):
        _compute(operator.setitem, self, index, values)

    @property
    def T(self):
        return self.transpose()

    def view(self, dtype=None):
        return self._view(np.ndarray.view, dtype or self.dtype)

    def fill(self, value):
        card.current_queue().add(functools.partial(self._values.fill, value), "fill", self.nbytes)

    def _refuse(self, *arguments, **options):
        raise TypeError("a device array was used as a host value")

    __array__ = __bool__ = __float__ = __int__ = __index__ = get = item = tolist = _refuse


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was used on the device")
    if isinstance(value, tuple | list):
        return type(value)(map(_unwrap, value))
    return value._values if isinstance(value, ndarray) else value


def _compute(function, *arguments, **options):
    card.current_queue().finish()
    card.journal.append(("array code", function.__name__))
    result = function(*_unwrap(arguments), **options)
    if result is None:
        return None
    if isinstance(arguments[0], ndarray) and result is arguments[0]._values:
        return arguments[0]
    return asarray(result)


def _forward(function):
    return lambda *arguments, **options: _compute(function, *arguments, **options)


for _name in ("reshape", "ravel", "transpose", "swapaxes", "squeeze"):
    setattr(ndarray, _name, functools.partialmethod(ndarray._view, getattr(np.ndarray, _name)))
for _name in ("astype", "sum", "cumsum", "max", "mean", "argsort", "repeat"):
    setattr(ndarray, _name, _forward(getattr(np.ndarray, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "xor", "lshift", "rshift"):
    for _form in ("", "r", "i"):
        setattr(ndarray, f"__{_form}{_name}__", _forward(getattr(np.ndarray, f"__{_form}{_name}__")))
for _name in ("neg", "abs", "pow", "eq", "lt", "le", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", _forward(getattr(np.ndarray, f"__{_name}__")))
for _name in "abs arange clip concatenate exp log rint sort sqrt square tanh unique where zeros_like".split():  # noqa: SIM905
    globals()[_name] = _forward(getattr(np, _name))
log1p, logaddexp, repeat = map(_forward, (np.log1p, np.logaddexp, np.repeat))
ascontiguousarray, maximum, minimum = map(_forward, (np.ascontiguousarray, np.maximum, np.minimum))


def zeros(shape, dtype=float):
    allocation = _Allocation(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(allocation.block.view(dtype).reshape(shape), allocation)


def asarray(a):
    array = zeros(np.shape(a), a.dtype)
    array._values[...] = a
    return array


def get_default_memory_pool():
    return SimpleNamespace(
        total_bytes=lambda: card.device.used, free_bytes=lambda: 0, free_all_blocks=lambda: None
    )
