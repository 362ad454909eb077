"""The decorators with which graph authors declare effects."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack, cast, overload

from langchain_core.tools import BaseTool

from consistency.effects.call import EffectCall, inside
from consistency.effects.declaration import Declaration
from consistency.effects.errors import EffectError
from consistency.effects.ledger import current_task
from consistency.effects.options import Options, checked
from consistency.effects.records import EffectKind
from consistency.effects.sync_async import AsyncRunner, SyncRunner, is_async
from consistency.effects.tools import with_wrapped_functions

F = TypeVar("F", bound=Callable[..., Any] | BaseTool)


@overload
def idempotent_node(key_fields: F, /) -> F: ...
@overload
def idempotent_node(
    key_fields: Sequence[str] | None = None, **options: Unpack[Options]
) -> Callable[[F], F]: ...
def idempotent_node(key_fields: Any = None, **options: Unpack[Options]) -> Any:
    """Record a node's effect, so that it is not repeated.

    With no `key_fields` it happens once per execution of its step. With them, once per set of
    those fields' values in the thread, or with `scope="global"` in all the client's threads: for
    good, or within `ttl`.
    If a call ends without an answer, `on_unknown` decides: "ask" waits for an operator;
    "retry" resends under the same `idempotency_key()`, for up to `provider_memory`; a function,
    given the same arguments, returns the result or raises `NotPerformed`. Exceptions of the types
    in `harmless` count as `NotPerformed`. With `approval`, the name of an action, it runs only on
    an operator's unused approval of that action, whose arguments match the key fields.
    """
    return _decorator(EffectKind.NODE, key_fields, options)


@overload
def idempotent_call(key_fields: F, /) -> F: ...
@overload
def idempotent_call(
    key_fields: Sequence[str] | None = None, **options: Unpack[Options]
) -> Callable[[F], F]: ...
def idempotent_call(key_fields: Any = None, **options: Unpack[Options]) -> Any:
    """Like `idempotent_node`, for a function or tool. `key_fields` names its arguments."""
    return _decorator(EffectKind.CALL, key_fields, options)


def idempotent_tools(tools: Iterable[F], **options: Unpack[Options]) -> list[F]:
    """Protected copies of tools, for `ToolNode` or `create_agent`. Protected ones are kept."""
    protect = _decorator(EffectKind.CALL, None, options)
    # A dict describes a tool that the model's provider runs.
    return [
        tool
        # With `approval`, a protected tool raises here. Keeping it would silently drop the option.
        if isinstance(tool, dict) or (_is_protected(tool) and not options.get("approval"))
        else protect(tool)
        for tool in tools
    ]


def llm_node(node: F) -> F:
    """Record a costly node's result, so that recovery does not pay for it again."""
    return cast(F, _protect(Declaration(kind=EffectKind.MODEL, function=cast(Any, node))))


def idempotency_key() -> str:
    """The key to hand the provider. It is the same on every try of the effect."""
    if effect := inside.get():
        return str(effect.record.provider_key)
    raise EffectError("idempotency_key() works only inside an idempotent_node or idempotent_call.")


def _decorator(kind: EffectKind, key_fields: Any, options: Options) -> Any:
    if callable(key_fields) or isinstance(key_fields, BaseTool):
        return _decorator(kind, None, options)(key_fields)
    declare = functools.partial(Declaration, kind=kind, **checked(key_fields, options))

    def decorate(target: Any) -> Any:
        if not isinstance(target, BaseTool):
            return _protect(declare(function=target))
        name = options.get("name") or target.name
        return with_wrapped_functions(
            target,
            lambda function, hidden: _protect(
                declare(function=function, name=name, injected=hidden)
            ),
        )

    return decorate


def _is_protected(target: Any) -> bool:
    parts = [getattr(target, name, None) for name in ("func", "coroutine", "_run", "_arun")]
    return any(hasattr(code, "declaration") for code in [target, *parts])


def _protect(declared: Declaration) -> Callable[..., Any]:
    function = declared.function
    if _is_protected(function):
        raise TypeError(f"{declared.label} is already declared as an effect. Use one decorator.")

    def call_for(runner: AsyncRunner, args: Any, kwargs: Any) -> EffectCall | None:
        if running := current_task():
            return EffectCall(declared, runner, running, args, kwargs)
        if declared.kind is EffectKind.MODEL:
            return None
        raise EffectError(
            f"{declared.label} is a protected effect, and runs only in a node of a graph that an "
            "Interlock worker is running. In tests, run the graph with consistency.testing."
        )

    def blocking(*args: Any, **kwargs: Any) -> Any:
        call = call_for(runner := SyncRunner(), args, kwargs)
        return runner.finish(call.run()) if call else function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        call = call_for(AsyncRunner(), args, kwargs)
        return await (_run_shielded(call) if call else function(*args, **kwargs))

    wrapper: Any = functools.wraps(function)(awaited if is_async(function) else blocking)
    wrapper.declaration = declared
    return cast(Callable[..., Any], wrapper)


async def _run_shielded(call: EffectCall) -> Any:
    """If cancelled, wait up to `GRACE` for an effect in flight to finish and be recorded."""
    work = asyncio.create_task(call.run())
    work.add_done_callback(lambda _: work.cancelled() or work.exception())  # Avoid a warning.
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        give_up_at = call.ledger.grace_ends_at()
        while call.is_in_flight and not work.done() and time.monotonic() < give_up_at:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=0.05)
        if call.is_in_flight:
            call.abandon()
        work.cancel()
        call.release()
        raise
