"""What a step needs to know of its function. Reading an annotation is slow, so the answers are kept."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from dibs.app.definition import Definition
from dibs.app.signature import returned_by, shape_of
from dibs.core import codec
from dibs.errors import InvalidTask, shown

_MAX_KEPT = 1_024  # for each handler


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether calling it only makes something to await, so that the call needs no thread."""
    if type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(fn) or getattr(fn, "_is_async", False)


def step_shape(handler: Definition, name: str, fn: Callable[..., Any], annotation: Any) -> codec.Shape:
    """Return the shape of a step's value: that of `annotation`, or else of the function's own."""
    if not callable(fn):
        raise InvalidTask(f"step {shown(name)}: expected a function to call, got {shown(fn)}")
    kept = handler._signature.step_shapes
    try:
        key = _identity(fn) if annotation is None else (annotation, repr(annotation))
        return kept[key]
    except KeyError:
        pass
    except (TypeError, NameError):  # The annotation has no hash, or names what is not defined yet.
        key = None
    what, unresolved = f"step {shown(name)}", list[Exception]()
    if annotation is not None:
        shape = shape_of(annotation, what)
    elif getattr(fn, "__module__", "") == "dibs.app.handler":
        # A handler's `enqueue` is annotated with a type variable, and its ref needs no annotation.
        shape = codec.PLAIN
    else:
        shape = returned_by(fn, handler._signature.scope, what, on_unresolved=unresolved.append)
        shape = codec.UNANNOTATED_STEP if shape is codec.JSON_FORM else shape
    if key is not None and not unresolved:
        if len(kept) >= _MAX_KEPT:
            kept.clear()
        kept[key] = shape
    return shape


def _identity(fn: Any) -> object:
    """Return a key that only functions with one return type share, or None if there is no cheap one.

    A lambda or an inner function is made anew in each run, so its code stands for it. A key must not keep a
    run's data alive, as a closure or a bound object would.
    """
    while type(fn) is not FunctionType:
        if type(fn) is MethodType:
            fn = fn.__func__
        elif type(fn) is partial:
            fn = fn.func
        elif isinstance(fn, Definition):
            fn = fn._declared
        elif isinstance(fn, type) or (inspect.isbuiltin(fn) and inspect.ismodule(fn.__self__)):
            return fn
        else:
            return (type(fn.__self__), fn.__name__) if inspect.isbuiltin(fn) else None
    if "<locals>" not in fn.__qualname__:
        return fn
    if fn.__dict__:  # A decorator has made it, or has changed it.
        return None
    code, returns = fn.__code__, fn.__annotations__.get("return", fn.__code__)
    if returns is code or type(returns) is type:
        return code, returns
    # Text is evaluated among the function's own variables, which may differ from one run to the next.
    text = returns if type(returns) is str else repr(returns)
    if any(variable in text for variable in code.co_freevars):
        return None
    # Unions compare as equal in any order, so the text is part of the key. Equal code may be in two modules.
    return code, returns, text, fn.__module__
