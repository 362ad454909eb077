"""Forms of numpy's arrays and scalars. numpy is optional, so it is imported only to read one."""

import sys
from typing import Any

from consistency.base.values.errors import UnstorableValue, check_text, unsupported
from consistency.base.values.form import Form

# Booleans, numbers, times and fixed-width strings: their bytes hold no pointers.
_PLAIN_KINDS = "biufcmMSU"


def form_for(cls: type) -> Form | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or cls.__module__ != "numpy":
        return None
    if cls is numpy.ndarray:
        return ARRAY
    return SCALAR if issubclass(cls, numpy.generic) else None


def _array_parts(array: Any) -> list[Any]:
    if array.dtype.kind not in _PLAIN_KINDS:
        raise UnstorableValue(
            f"a numpy array of dtype {array.dtype.name}", "Convert it with tolist()."
        )
    if array.dtype.kind == "U":
        check_text("".join(array.ravel().tolist()))
    order = "F" if array.flags.fnc else "C"
    return [array.dtype.str, list(array.shape), order, array.tobytes(order)]


def _build_array(dtype: str, shape: list[int], order: Any, data: bytes) -> Any:
    import numpy

    if numpy.dtype(dtype).kind not in _PLAIN_KINDS:
        raise ValueError("not a plain dtype")
    return numpy.frombuffer(data, dtype).reshape(shape, order=order).copy(order)


def _scalar_parts(scalar: Any) -> list[Any]:
    array = sys.modules["numpy"].asarray(scalar)
    dtype, _, _, data = _array_parts(array)
    rebuilt = _build_scalar(dtype, data)
    # Two scalar types can share one dtype, and a string loses its trailing NULs in an array.
    if type(rebuilt) is not type(scalar) or rebuilt.dtype != scalar.dtype:
        raise unsupported(type(scalar))
    return [dtype, data]


def _build_scalar(dtype: str, data: bytes) -> Any:
    return _build_array(dtype, [], "C", data)[()]


ARRAY = Form(62, _array_parts, _build_array)
SCALAR = Form(63, _scalar_parts, _build_scalar)
