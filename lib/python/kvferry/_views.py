"""Where an array's memory lies, for NumPy, PyTorch, DLPack and the buffer protocol.

None of those libraries is imported here: an object of theirs brings along all that is needed.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Hashable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_ssize_t, c_void_p, py_object
from typing import Any, NamedTuple

from ._arguments import unsigned
from ._errors import InvalidError


class View(NamedTuple):
    """Memory by its address, for callers who have no array. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int
    format: str | None = None  # None for plain bytes
    owner: object = None  # kept alive for as long as the memory may be touched
    allocation: Hashable = None  # views that agree on it share a region
    read_only: bool = False
    gpu: int | None = None  # the index of a CUDA device


def describe(source: Any) -> View:
    """The View of any array or buffer. It makes no copy, and no stride is negative."""
    if isinstance(source, View):
        view = _from_fields(source)
    elif is_tensor(source):
        view = _from_tensor(source)
    elif hasattr(source, "__array_struct__") and hasattr(source, "flags"):
        view = _from_ndarray(source)
    elif hasattr(source, "__dlpack__"):
        view = _from_dlpack(source)
    else:
        view = _from_buffer(source)
    if all(stride >= 0 for stride in view.strides):
        return view
    for axis, (count, stride) in enumerate(zip(view.shape, view.strides)):
        if stride < 0 and count > 1:
            raise InvalidError(f"axis {axis} has the negative stride {stride}; pass it unreversed")
    return view._replace(strides=tuple(abs(stride) for stride in view.strides))


def extent(view: View) -> int:
    """The bytes from a view's first element to the end of its last."""
    if 0 in view.shape:
        return 0
    return view.element_size + sum((n - 1) * step for n, step in zip(view.shape, view.strides))


def contiguous(source: Any, *, writable: bool = False) -> View:
    """The View of a buffer whose extent() bytes lie in order, with no gaps."""
    view = describe(source)
    packed = _packed_strides(view.shape, view.element_size)
    if extent(view) and any(n > 1 and a != b for n, a, b in zip(view.shape, view.strides, packed)):
        raise InvalidError(f"the buffer has strides {view.strides}; expected contiguous {packed}")
    if writable and view.read_only:
        raise InvalidError("the buffer is read-only; expected a writable one")
    return view


def is_tensor(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.Tensor)


def _packed_strides(shape: Sequence[int], element_size: int) -> tuple[int, ...]:
    strides = [element_size] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def _allocation(source: Any) -> Hashable:
    """Names the object at the end of a chain of views, which owns the memory."""
    while True:
        base = source.obj if isinstance(source, memoryview) else getattr(source, "base", None)
        if base is None:
            return ("object", id(source))
        source = base


def _from_fields(view: View) -> View:
    if len(view.shape) != len(view.strides):
        raise InvalidError(f"the view has {len(view.shape)} axes and {len(view.strides)} strides")
    return view._replace(
        address=unsigned("address", view.address),
        shape=tuple(unsigned("an axis's length", count) for count in view.shape),
        strides=tuple(unsigned("a stride", stride) for stride in view.strides),
        element_size=unsigned("element_size", view.element_size, 32),
    )


def _from_tensor(tensor: Any) -> View:
    if tensor.device.type not in ("cpu", "cuda"):
        raise InvalidError(f'the tensor is on "{tensor.device}"; expected "cpu" or "cuda"')
    if str(tensor.layout) != "torch.strided":
        raise InvalidError(f"the tensor is {tensor.layout}; expected torch.strided")
    size = tensor.element_size()
    name = str(tensor.dtype).rpartition(".")[2]
    # The storage, because `tensor.data = ...` would free the memory under a tensor that lives on.
    storage = tensor.untyped_storage()
    return View(
        tensor.data_ptr(),
        tuple(tensor.shape),
        tuple(stride * size for stride in tensor.stride()),
        size,
        None if name == "uint8" else name,
        owner=storage,
        allocation=("storage", storage.data_ptr()),
        gpu=tensor.device.index if tensor.device.type == "cuda" else None,
    )


def _from_ndarray(array: Any) -> View:
    dtype = array.dtype
    if dtype.hasobject:
        raise InvalidError("the array holds Python objects; expected numbers")
    named = dtype.isnative and not dtype.name.startswith(("uint8", "void", "bytes", "str"))
    address, read_only = array.__array_interface__["data"]
    return View(
        address,
        array.shape,
        array.strides,
        dtype.itemsize,
        dtype.name if named else None,
        owner=array,
        allocation=_allocation(array),
        read_only=read_only,
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own: those of ctypes.pythonapi are shared with every other package.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _Buffer(ctypes.Structure):
    """Py_buffer."""

    _fields_ = (
        ("buf", c_void_p),
        ("obj", c_void_p),
        ("len", c_ssize_t),
        ("itemsize", c_ssize_t),
        ("readonly", c_int),
        ("ndim", c_int),
        ("rest", c_void_p * 5),
    )


_get_buffer = _python_function("PyObject_GetBuffer", c_int, py_object, POINTER(_Buffer), c_int)
_release_buffer = _python_function("PyBuffer_Release", None, POINTER(_Buffer))
_BUFFER_RECORDS_READ_ONLY = 0x1C
_BUFFER_KINDS = {
    **dict.fromkeys("bhilq", "int"),
    **dict.fromkeys("HILQ", "uint"),
    **dict.fromkeys("efd", "float"),
}


def _from_buffer(source: Any) -> View:
    try:
        # While this lives, a bytearray cannot be resized, nor an mmap closed.
        memory = memoryview(source)
    except TypeError:
        raise TypeError(
            f"a {type(source).__name__} has no memory to share; expected a NumPy array, "
            "a PyTorch tensor, a DLPack object, a buffer or a kvferry.View"
        ) from None
    buffer = _Buffer()
    _get_buffer(memory, buffer, _BUFFER_RECORDS_READ_ONLY)
    address = buffer.buf or 0
    _release_buffer(buffer)
    kind = _BUFFER_KINDS.get(memory.format.lstrip("@=<"))
    return View(
        address,
        memory.shape or (),
        memory.strides or (),
        memory.itemsize,
        kind and f"{kind}{8 * memory.itemsize}",
        owner=memory,
        allocation=_allocation(memory),
        read_only=memory.readonly,
    )


class _Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor begins."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(ctypes.c_int64)),
        ("strides", POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = _python_function("PyCapsule_GetName", c_char_p, py_object)
_capsule_pointer = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_DLPACK_HOST = (1, 3)  # plain and pinned
_DLPACK_CUDA = (2, 13)  # plain and managed
_DLPACK_READ_ONLY = 1
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


def _dlpack_format(tensor: _Tensor) -> str | None:
    if tensor.lanes != 1:
        return None
    if tensor.code not in _DLPACK_KINDS:
        return _DLPACK_NAMES.get(tensor.code)
    name = f"{_DLPACK_KINDS[tensor.code]}{tensor.bits}"
    return None if name == "uint8" else name


def _from_dlpack(source: Any) -> View:
    try:
        capsule = source.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:
        capsule = source.__dlpack__()
    name = _capsule_name(capsule)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, name))
        if versioned.version[0] != 1:
            raise InvalidError(f"the view is of DLPack {versioned.version[0]}; expected 0 or 1")
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor, flags = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    if tensor.device_type not in _DLPACK_HOST + _DLPACK_CUDA:
        raise InvalidError(
            f"the view's DLPack device is {tensor.device_type}; expected CPU or CUDA"
        )
    size, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise InvalidError(f"the view's elements have {tensor.bits} bits; pass it as whole bytes")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = _packed_strides(shape, size)
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * size for axis in range(tensor.ndim))
    return View(
        (tensor.data or 0) + tensor.byte_offset,
        shape,
        strides,
        size,
        _dlpack_format(tensor),
        owner=(source, capsule),  # a capsule that nobody consumes frees its tensor itself
        read_only=bool(flags & _DLPACK_READ_ONLY),
        gpu=tensor.device if tensor.device_type in _DLPACK_CUDA else None,
    )
