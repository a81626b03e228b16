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
    POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY
    POSITIONAL_OR_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD
    VAR_POSITIONAL = inspect.Parameter.VAR_POSITIONAL
    KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
    VAR_KEYWORD = inspect.Parameter.VAR_KEYWORD

    name: str
    kind: Any
    default: Any
    annotation: Callable[[], Any]  # read late, when the names in it are defined
    source: Any  # the function in whose scope the annotation was written

    @property
    def is_positional(self) -> bool:
        return self.kind in (self.POSITIONAL_ONLY, self.POSITIONAL_OR_KEYWORD)

    @property
    def is_variadic(self) -> bool:
        return self.kind in (self.VAR_POSITIONAL, self.VAR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Interface:
    parameters: list[Parameter]
    returns: Any  # the annotation
    source: Any  # the function in whose scope that was written
    is_async: bool  # it is to be called on an event loop, and its result awaited
    is_generator: bool
    decorated: bool = False
    by_position: bool = False  # a decorator needs its arguments by position
    changes_result: bool = False  # a decorator may return what the annotation does not describe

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
    """Raises `TypeError` or `ValueError` for a callable that has no signature."""
    if hasattr(type(function), "_declared"):  # a handler, which passes everything on
        return interface_of(function._declared)
    if type(function) is MethodType:
        return _applied(interface_of(function.__func__), 1, {})
    if isinstance(function, functools.partial):
        return _applied(interface_of(function.func), len(function.args), function.keywords)
    if isinstance(function, type):
        return _declared(function, function.__init__)  # type: ignore[misc]
    if hasattr(function, "__wrapped__"):
        return _decorated(function)
    if type(type(function).__call__) is FunctionType and not hasattr(function, "__signature__"):
        return _applied(interface_of(type(function).__call__), 1, {})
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
    """The interface that is left once `count` positional arguments and these keywords are given."""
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
    own = _own_parameters(wrapper)[wrapper.function is not function :]
    kinds = {parameter.kind for parameter in own}
    by_position = (
        (Parameter.VAR_POSITIONAL in kinds and Parameter.VAR_KEYWORD not in kinds)
        or any(forward.trailing for forward in wrapper.forwards)
        or wrapper.reads_by_position()
    )
    parameters = _merged(own, inner.parameters, wrapper)
    return replace(outer, parameters=parameters, by_position=inner.by_position or by_position)


def _own_parameters(wrapper: Wrapper) -> list[Parameter]:
    function = wrapper.function
    # A copy has none of the attributes by which the wrapper poses as another function.
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return [
        Parameter(p.name, p.kind, p.default, functools.partial(wrapper.annotation, p.name), function)
        for p in inspect.signature(bare).parameters.values()
    ]


def _merged(own: list[Parameter], inner: list[Parameter], wrapper: Wrapper) -> list[Parameter]:
    """The wrapper's named parameters, and those of the wrapped function that it leaves to the caller."""
    named = {p.name: _annotated_as_inner(p, inner, wrapper) for p in own if not p.is_variadic}
    if len(named) == len(own):
        return list(named.values())
    taken = wrapper.taken_keywords()
    for name, has_default in taken.items():
        popped = Parameter(
            name, Parameter.KEYWORD_ONLY, _SUPPLIED if has_default else EMPTY, lambda: EMPTY, None
        )
        named.setdefault(name, _annotated_as_inner(popped, inner, wrapper))

    positional = [p.name for p in inner if p.is_positional]
    supplied = []  # at each call of the wrapped function
    for forward in wrapper.forwards:
        last = positional[len(positional) - len(forward.trailing) :]
        supplied.append({*positional[: len(forward.leading)], *last, *forward.keywords})

    merged = {name: p for name, p in named.items() if p.is_positional}
    for parameter in inner:
        name = parameter.name
        if parameter.is_variadic:
            if any(p.kind is parameter.kind for p in own):
                merged.setdefault(name, parameter)
        elif name in named:
            if name not in positional[: min((len(f.leading) for f in wrapper.forwards), default=0)]:
                default = (
                    parameter.default
                    if name in taken and parameter.default is not EMPTY
                    else named[name].default
                )
                merged.setdefault(name, replace(parameter, default=default))
        elif not supplied or not all(name in names for names in supplied):
            optional = wrapper.may_supply(name) or any(name in names for names in supplied)
            merged[name] = (
                replace(parameter, default=_SUPPLIED)
                if optional and parameter.default is EMPTY
                else parameter
            )
    return list((merged | {name: p for name, p in named.items() if name not in merged}).values())


def _annotated_as_inner(own: Parameter, inner: list[Parameter], wrapper: Wrapper) -> Parameter:
    """A parameter that is passed on, under its own name or by position, has the annotation that it meets."""
    twins = [p for p in inner if p.name == own.name and not p.is_variadic]
    for forward in wrapper.forwards:
        twins += [p for p, given in zip(inner, forward.leading, strict=False) if is_name(given, own.name)]
    return replace(own, annotation=twins[0].annotation, source=twins[0].source) if twins else own
