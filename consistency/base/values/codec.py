"""Encodes values as bytes and back. A value that would not come back exactly is refused.

The bytes are plain msgpack. A type that msgpack lacks is an extension whose payload is the array of
its parts (see `form.py`). Nothing is compressed or referenced, so the encoding of a nested value
appears unchanged inside its parent's, and storage can split a value there.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from ormsgpack import Ext, packb, unpackb

from consistency.base.values import arrays, classes, standard
from consistency.base.values.errors import (
    UnreadableValue,
    UnstorableValue,
    check_text,
    field_step,
    key_step,
    label,
    too_deep,
)
from consistency.base.values.form import Form
from consistency.base.values.remains import placeholder_for

# Above the limit on request bodies, since state wraps what a client sent.
MAX_DEPTH = 128

_NATIVE = frozenset({type(None), bool, float, bytes})
_END_MARK = 0xFEDC_BA98_7654_3210
_instances: ContextVar[dict[bytes, Any] | None] = ContextVar("instances", default=None)
_causes: ContextVar[list[str] | None] = ContextVar("causes", default=None)

_forms: dict[type, Form] = dict(standard.FORMS)
_builders: dict[int, Callable[..., Any]] = {
    standard.DICT_WITH_ANY_KEYS: lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True)),
    standard.SET: lambda *items: set(items),
    standard.FROZENSET: lambda *items: frozenset(items),
    **{form.code: form.build for form in (*standard.FORMS.values(), arrays.ARRAY, arrays.SCALAR)},
    **classes.BUILDERS,
}


def encode(value: Any) -> bytes:
    """Raises UnstorableValue unless `decode` would return an equal value of the same types."""
    try:
        return packb(_pack(value, MAX_DEPTH))
    except RecursionError:
        raise too_deep(MAX_DEPTH) from None


@contextlib.contextmanager
def sharing_instances() -> Iterator[None]:
    """Decode equal models to one shared object. Use it only where nothing will change them."""
    token = _instances.set({})
    try:
        yield
    finally:
        _instances.reset(token)


@contextlib.contextmanager
def salvaging(causes: list[str] | None = None) -> Iterator[None]:
    """Decode with `salvage`, and add each failure to `causes`. Use the values only for display."""
    token = _causes.set([] if causes is None else causes)
    try:
        yield
    finally:
        _causes.reset(token)


def decode(data: bytes, *, salvage: bool = False) -> Any:
    """Raises UnreadableValue unless every part of the value can be rebuilt.

    With `salvage`, only damaged bytes raise. A part that cannot be rebuilt gets a placeholder.
    """
    # ormsgpack replaces whatever the hook raises with an error that has no cause.
    failures: list[BaseException] = []
    causes = [] if salvage else _causes.get()

    def build(code: int, payload: bytes) -> Any:
        parts = None
        try:
            parts = unpackb(payload, ext_hook=build)
            return _builders[code](*parts)
        except BaseException as error:
            failure = _explain(error, code, parts)
            if causes is not None and parts and isinstance(failure, UnreadableValue):
                causes.append(str(failure))
                return placeholder_for(code, parts, failure)
            failures.append(failure)
            raise

    def build_once(code: int, payload: bytes) -> Any:
        if instances is None or code != classes.MODEL:
            return build(code, payload)
        if (instance := instances.get(payload)) is None:
            instance = instances[payload] = build(code, payload)
        return instance

    instances = None if salvage else _instances.get()
    hook = build if instances is None else build_once
    try:
        # ormsgpack ignores trailing bytes. Append a mark, which such bytes would displace.
        value, mark = unpackb(b"".join((b"\x92", data, packb(_END_MARK))), ext_hook=hook)
    except ValueError:
        mark = None
    if failures:
        raise failures[0]
    if type(mark) is not int or mark != _END_MARK:
        raise UnreadableValue("Cannot read a stored value: its bytes are damaged.")
    return value


def _explain(error: BaseException, code: int, parts: Any) -> BaseException:
    if isinstance(error, UnreadableValue) or not isinstance(error, Exception):
        return error
    if code not in _builders:
        return UnreadableValue(
            f"Cannot read a stored value of the unknown kind {code}. A later release may have "
            "written it."
        )
    if code in classes.BUILDERS and isinstance(parts, list) and parts:
        what = str(parts[0]).replace(":", ".")
    else:
        known = (label(cls) for cls, form in standard.FORMS.items() if form.code == code)
        what = next(known, "value")
    failure = UnreadableValue(
        f"Cannot read a stored {what}: rebuilding it raised {type(error).__name__}."
    )
    failure.__cause__ = error
    return failure


def _pack(value: Any, levels: int) -> Any:
    """Convert to types that ormsgpack writes exactly. `levels` is the nesting still allowed.

    ormsgpack cannot do this itself: it writes a bytearray as bytes, and its errors give no path.
    """
    cls = type(value)
    if cls is str:
        return value if value.isascii() else check_text(value)
    if cls in _NATIVE or (cls is int and -(2**63) <= value < 2**64):
        return value
    if cls is dict:
        return _pack_dict(value, levels, key_step)
    if cls is list:
        return _pack_list(value, levels)
    if cls is set or cls is frozenset:
        # Sorted, as a set's own order differs between processes.
        items = sorted(_pack_list(value, levels), key=packb)
        return Ext(standard.SET if cls is set else standard.FROZENSET, packb(items))

    form = _forms.get(cls)
    if form is None:
        form = _forms[cls] = arrays.form_for(cls) or classes.form_for(cls)
    code, parts, _, has_fields = form
    packed = []
    for part in parts(value):
        if has_fields and type(part) is dict:
            packed.append(_pack_dict(part, levels, field_step))
        else:
            packed.append(_pack(part, levels))
    return Ext(code, packb(packed))


def _pack_list(items: Iterable[Any], levels: int) -> list[Any]:
    if not levels:
        raise too_deep(MAX_DEPTH)
    packed: list[Any] = []
    try:
        for item in items:
            packed.append(item if type(item) is str and item.isascii() else _pack(item, levels - 1))
    except UnstorableValue as error:
        error.inside(f"[{len(packed)}]")
        raise
    return packed


def _pack_dict(items: dict[Any, Any], levels: int, step: Callable[[Any], str]) -> Any:
    if not levels:
        raise too_deep(MAX_DEPTH)
    key = None
    try:
        for key in items:
            if type(key) is not str:
                break
            if not key.isascii():
                check_text(key)
        else:
            packed = items.copy()
            for key, item in items.items():
                if type(item) is not str or not item.isascii():
                    packed[key] = _pack(item, levels - 1)
            return packed

        flat = []
        for key, item in items.items():
            flat += [_pack(key, levels - 1), _pack(item, levels - 1)]
        return Ext(standard.DICT_WITH_ANY_KEYS, packb(flat))
    except UnstorableValue as error:
        error.inside(step(key))
        raise
