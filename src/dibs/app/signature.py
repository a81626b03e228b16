"""A handler's arguments and result, to JSON and back by its annotations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import msgspec

from dibs import codec
from dibs.app import refs
from dibs.checks import shown
from dibs.errors import InvalidTask

if TYPE_CHECKING:
    from dibs.app.app import App

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode


def shape_of(annotation: Any, what: str) -> codec.Shape:
    try:
        return codec.Shape(annotation)
    except (TypeError, NameError) as error:
        raise InvalidTask(f"{what}: its annotation has no JSON form: {error}") from None


def resolve(function: Any, annotation: Any, scope: Mapping[str, Any], what: str) -> Any:
    """The annotation with any strings in it evaluated where the function was defined."""
    if annotation is inspect.Parameter.empty:
        return Any
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    names = dict(scope)
    with contextlib.suppress(TypeError, ValueError):
        names.update(inspect.getclosurevars(function).nonlocals)
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}), names, True)["value"]
    except Exception as error:
        raise InvalidTask(
            f"{what}: its annotation cannot be evaluated ({error}); import that name when the program runs"
        ) from None


def returned_by(function: Callable[..., Any], scope: Mapping[str, Any], what: str) -> codec.Shape:
    if isinstance(function, type):
        return shape_of(function, what) if function not in (dict, list) else codec.PLAIN
    try:
        annotation = inspect.signature(function).return_annotation
    except (TypeError, ValueError):
        return codec.PLAIN
    annotation = resolve(function, annotation, scope, what)
    if annotation in (typing.NoReturn, typing.Never) or isinstance(annotation, typing.TypeVar):
        return codec.PLAIN
    return shape_of(annotation, what)


class Signature:
    """Annotations are evaluated on first use, so they may name what is defined further down."""

    def __init__(self, name: str, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self._name = name
        self._function = function
        self.scope = scope
        self._parameters: dict[str, inspect.Parameter] = {}
        self._rest: inspect.Parameter | None = None
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise InvalidTask(
                    f"handler {name!r}: arguments are stored by name, so {parameter.name!r} cannot be "
                    "positional-only or *args"
                )
            if parameter.kind is parameter.VAR_KEYWORD:
                self._rest = parameter
            else:
                self._parameters[parameter.name] = parameter
        everyone = self._parameters.values()
        self._positional = [p.name for p in everyone if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.required = frozenset(p.name for p in everyone if p.default is p.empty)
        # The fewest positional arguments that leave none missing.
        self._enough = len(self.required) if self.required <= set(self._positional) else math.inf

    @functools.cached_property
    def result(self) -> codec.Shape:
        return returned_by(self._function, self.scope, f"result of {self._name!r}")

    @functools.cached_property
    def shapes(self) -> dict[str, codec.Shape]:
        return {name: self._shape(parameter) for name, parameter in self._parameters.items()}

    @functools.cached_property
    def others(self) -> codec.Shape | None:
        """The shape of `**kwargs`, if there is one."""
        return self._shape(self._rest) if self._rest else None

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The defaults that have a JSON form, as a payload would hold them."""
        found = {}
        for name, parameter in self._parameters.items():
            if parameter.default is not parameter.empty:
                with contextlib.suppress(InvalidTask):
                    found[name] = codec.decode(
                        self.shapes[name].encode(parameter.default, name, codec.MAX_SIZE)
                    )
        return found

    def _shape(self, parameter: inspect.Parameter) -> codec.Shape:
        what = self._what(parameter.name)
        annotation = resolve(self._function, parameter.annotation, self.scope, what)
        if parameter.default is None and annotation is not Any:
            annotation = typing.Optional[annotation]  # noqa: UP045 (not every annotation has `|`)
        return shape_of(annotation, what)

    def _what(self, argument: str) -> str:
        quoted = repr(argument) if argument in self._parameters else shown(argument)
        return f"argument {quoted} of {self._name!r}"

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._positional):
            raise InvalidTask(
                f"{self._name!r} takes {len(self._positional)} positional arguments, but got {len(args)}"
            )
        arguments = dict(zip(self._positional, args, strict=False)) if args else {}
        for name, value in kwargs.items():
            if name in arguments:
                raise InvalidTask(f"{self._what(name)} is given twice")
            arguments[name] = value
        self._check_names(arguments)
        return arguments

    def _check_names(self, given: Mapping[str, Any]) -> None:
        if self._rest is None and not given.keys() <= self._parameters.keys():
            extra = next(name for name in given if name not in self._parameters)
            takes = ", ".join(self._parameters) or "none"
            raise InvalidTask(f"{self._what(extra)} is unknown; it takes {takes}")
        if not self.required <= given.keys():
            missing = next(name for name in self._parameters if name in self.required and name not in given)
            raise InvalidTask(f"{self._what(missing)} is missing")

    def encode(
        self, kwargs: Mapping[str, Any], limit: int, args: tuple[Any, ...] = ()
    ) -> tuple[bytes, list[str]]:
        """The payload, and the tasks whose outputs it holds."""
        names = self._positional
        if kwargs or not self._enough <= len(args) <= len(names):
            fields = self._bind(args, kwargs)
        else:
            fields = {}
            for value in args:
                fields[names[len(fields)]] = value
        shapes, _ = self.shapes, self.result
        outputs: list[str] = []
        for name in fields:
            shape, value = shapes.get(name) or self.others or codec.PLAIN, fields[name]
            if not shape.is_plain(value, limit):
                fields[name] = msgspec.Raw(shape.encode(value, self._what(name), limit, outputs))
        try:
            payload = _encode(fields)
        except UnicodeError:
            raise InvalidTask(f"payload of {self._name!r} has a name that is not valid text") from None
        if len(payload) > limit:
            raise codec.too_large(f"payload of {self._name!r}", limit, len(payload))
        return payload, outputs

    def decode(self, app: App, payload: bytes) -> dict[str, Any]:
        """The keyword arguments. Raises `InvalidTask` if they do not fit, or one of `codec.UNREADABLE`."""
        # An annotation that cannot be used must show before the handler has had any effect.
        shapes, _ = self.shapes, self.result
        if payload == b"{}" and not self.required:
            return {}
        fields = _split(payload)
        self._check_names(fields)
        has_refs = refs.mentioned_in(payload)
        arguments = {}
        for name, data in fields.items():
            shape = shapes.get(name) or self.others or codec.PLAIN
            try:
                arguments[name] = refs.decode(app, shape, bytes(data)) if has_refs else shape.decode(data)
            except Exception as error:
                raise InvalidTask(f"{self._what(name)} does not fit its annotation: {error}") from None
        return arguments
