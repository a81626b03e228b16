"""What a callable takes and returns, as its caller sees it: through decorators, partials and methods."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from dibs.app.wrappers import Wrapper, is_name

EMPTY = inspect.Parameter.empty
# The default of a parameter that a decorator fills in when the caller leaves it out.
_SUPPLIED = object()

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # A name that is not defined yet becomes a forward reference, where it would raise NameError.
    signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


@dataclasses.dataclass(frozen=True)
class Parameter:
    """Like `inspect.Parameter`, but it knows which of the stacked functions its annotation comes from."""

    POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY
    POSITIONAL_OR_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD
    VAR_POSITIONAL = inspect.Parameter.VAR_POSITIONAL
    KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
    VAR_KEYWORD = inspect.Parameter.VAR_KEYWORD

    name: str
    kind: Any
    default: Any
    annotation: Callable[[], Any]  # It is read late, when the names in it are defined.
    source: Any  # The annotation is evaluated in this function's scope.

    @property
    def is_positional(self) -> bool:
        return self.kind in (self.POSITIONAL_ONLY, self.POSITIONAL_OR_KEYWORD)

    @property
    def is_variadic(self) -> bool:
        return self.kind in (self.VAR_POSITIONAL, self.VAR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Interface:
    """How a callable is called and what it returns, with every decorator taken into account."""

    parameters: list[Parameter]
    returns: Any  # This is the return annotation.
    source: Any  # The return annotation is evaluated in this function's scope.
    is_async: bool  # It must be called on an event loop, and its result awaited.
    is_generator: bool
    decorated: bool = False
    by_position: bool = False  # A decorator needs the arguments by position.
    changes_result: bool = False  # A decorator may return what the annotation does not describe.

    @property
    def takes_instance(self) -> bool:
        """Whether this is a method that needs its `self` or `cls`, and has no annotation to store it by."""
        owner = getattr(self.source, "__qualname__", "").rpartition(".")[0]
        if not owner or owner.endswith("<locals>") or not self.parameters:
            return False
        first = self.parameters[0]
        is_first = first.name in getattr(getattr(self.source, "__code__", None), "co_varnames", ())[:1]
        return is_first and first.name in ("self", "cls") and first.default is first.annotation() is EMPTY


def interface_of(function: Any) -> Interface:
    """Work out the interface one layer at a time, from the innermost function outward.

    Raises `TypeError` or `ValueError` for a callable that has no signature.
    """
    if hasattr(type(function), "_declared"):  # A Handler passes everything on to its function.
        return interface_of(function._declared)
    if type(function) is MethodType:
        return _applied(interface_of(function.__func__), count=1, keywords={})
    if isinstance(function, functools.partial):
        return _applied(interface_of(function.func), len(function.args), function.keywords)
    if isinstance(function, type):
        return _declared(function, function.__init__)  # type: ignore[misc]
    if hasattr(function, "__wrapped__"):
        return _decorated(function)
    if type(type(function).__call__) is FunctionType and not hasattr(function, "__signature__"):
        return _applied(interface_of(type(function).__call__), count=1, keywords={})
    return _declared(function, function)


def _declared(function: Any, source: Any) -> Interface:
    def annotation(name: str) -> Any:
        return signature_of(function).parameters[name].annotation

    signature = signature_of(function)
    parameters = [
        Parameter(p.name, p.kind, p.default, functools.partial(annotation, p.name), source)
        for p in signature.parameters.values()
    ]
    return Interface(parameters, signature.return_annotation, source, _is_async(function), _yields(function))


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _applied(inner: Interface, count: int, keywords: dict[str, Any]) -> Interface:
    """Return the interface that is left once `count` positional arguments and these keywords are given."""
    left, by_keyword = [], False
    for index, parameter in enumerate(inner.parameters):
        if index < count and parameter.is_positional:
            continue
        if parameter.name in keywords and not parameter.is_variadic:
            parameter, by_keyword = replace(parameter, default=keywords[parameter.name]), True
        if by_keyword and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            parameter = replace(parameter, kind=Parameter.KEYWORD_ONLY)
        if not (by_keyword and parameter.kind is Parameter.VAR_POSITIONAL):
            left.append(parameter)
    return replace(inner, parameters=left)


def _decorated(function: Any) -> Interface:
    """Return the interface of a wrapper that was made with `functools.wraps`."""
    inner, wrapper = interface_of(function.__wrapped__), Wrapper(function)
    outer = replace(
        inner,
        is_async=_is_async(function) or (inner.is_async and not wrapper.runs_coroutine()),
        is_generator=_yields(function),
        decorated=True,
        changes_result=inner.changes_result or wrapper.changes_result(),
    )
    # `functools.wraps` copies a `__signature__`, which then says nothing of this wrapper.
    stated = getattr(function, "__signature__", None)
    if stated is not None and stated is not getattr(function.__wrapped__, "__signature__", None):
        return replace(outer, parameters=_declared(function, inner.source).parameters)
    if type(wrapper.function) is not FunctionType:
        return outer
    own = _own_parameters(wrapper)
    if wrapper.function is not function:
        own = own[1:]  # The wrapper is an object, and this drops the `self` of its `__call__`.
    kinds = {parameter.kind for parameter in own}
    by_position = (
        (Parameter.VAR_POSITIONAL in kinds and Parameter.VAR_KEYWORD not in kinds)
        or any(call.trailing for call in wrapper.inner_calls)
        or wrapper.reads_by_position()
    )
    parameters = _merged(own, inner.parameters, wrapper)
    return replace(outer, parameters=parameters, by_position=inner.by_position or by_position)


def _own_parameters(wrapper: Wrapper) -> list[Parameter]:
    function = wrapper.function
    # A copy lacks the attributes through which `functools.wraps` shows another function's signature.
    undisguised = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    undisguised.__kwdefaults__ = function.__kwdefaults__
    return [
        Parameter(p.name, p.kind, p.default, functools.partial(wrapper.annotation, p.name), function)
        for p in inspect.signature(undisguised).parameters.values()
    ]


def _merged(own: list[Parameter], inner: list[Parameter], wrapper: Wrapper) -> list[Parameter]:
    """Return the wrapper's named parameters, and those of the wrapped function that the caller passes."""
    named = {p.name: _annotated_as_inner(p, inner, wrapper) for p in own if not p.is_variadic}
    if len(named) == len(own):  # Without *args or **kwargs, it can take no other argument.
        return list(named.values())
    popped = wrapper.popped_keywords()
    for name, has_default in popped.items():
        default = _SUPPLIED if has_default else EMPTY
        keyword = Parameter(name, Parameter.KEYWORD_ONLY, default, annotation=lambda: EMPTY, source=None)
        named.setdefault(name, _annotated_as_inner(keyword, inner, wrapper))

    positional = [p.name for p in inner if p.is_positional]
    passed_first = positional[: min((len(call.leading) for call in wrapper.inner_calls), default=0)]
    supplied = [call.supplies(positional) for call in wrapper.inner_calls]

    # Order matters to positional arguments: the wrapper's own come first, and then the wrapped function's.
    merged = {name: p for name, p in named.items() if p.is_positional}
    for parameter in inner:
        name, has_default = parameter.name, parameter.default is not EMPTY
        is_supplied = [name in names for names in supplied]
        if parameter.is_variadic:
            if any(p.kind is parameter.kind for p in own):
                merged.setdefault(name, parameter)
        elif name in named:  # Both functions have it, and the wrapper sees it first.
            if name not in passed_first:
                default = parameter.default if name in popped and has_default else named[name].default
                merged.setdefault(name, replace(parameter, default=default))
        elif not (is_supplied and all(is_supplied)):
            # One that the wrapper always supplies is left out. One that it may supply becomes optional.
            becomes_optional = not has_default and (any(is_supplied) or wrapper.may_supply(name))
            merged[name] = replace(parameter, default=_SUPPLIED) if becomes_optional else parameter
    return [*merged.values(), *(p for name, p in named.items() if name not in merged)]


def _annotated_as_inner(own: Parameter, inner: list[Parameter], wrapper: Wrapper) -> Parameter:
    """Give a wrapper's parameter the annotation of the wrapped function's that it is passed on to."""
    matches = [p for p in inner if p.name == own.name and not p.is_variadic]
    for call in wrapper.inner_calls:
        matches += [p for p, given in zip(inner, call.leading, strict=False) if is_name(given, own.name)]
    return replace(own, annotation=matches[0].annotation, source=matches[0].source) if matches else own
