"""A handler's arguments and result, to JSON and back by its annotations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import typing
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec

from dibs.app import callables, refs
from dibs.app.callables import EMPTY, Interface, Parameter
from dibs.core import codec
from dibs.errors import InvalidTask, shown

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_encode = msgspec.json.Encoder().encode

_CONTEXT_ADVICE = "dibs passes no context: remove {!r}, and call dibs.context() in the handler"


class Unresolved(InvalidTask):
    """An annotation names something that is not defined when the program runs."""


@functools.lru_cache(maxsize=1024)
def _cached_shape(kind: Callable[[Any], codec.Shape], annotation: Any) -> codec.Shape:
    """Build a shape once, because a step asks for its shape every time that it runs."""
    return kind(annotation)


def shape_of(annotation: Any, what: str, kind: Callable[[Any], codec.Shape] = codec.Shape) -> codec.Shape:
    """Return the annotation's shape, or raise `InvalidTask` with `what` as the subject of its message."""
    try:
        shape = _cached_shape(kind, annotation) if _is_hashable(annotation) else kind(annotation)
    except NameError as error:
        raise _unresolved(what, error) from None
    except (TypeError, RecursionError) as error:
        raise InvalidTask(f"{what}: its annotation has no JSON form: {error}") from None
    for name in shape.ignored_serializers:
        warnings.warn(
            f"{what}: dibs ignores the {name} in its annotation, and stores the value in its own JSON form; "
            "to use it, make the value a field of a pydantic model",
            stacklevel=2,
        )
    return shape


def _is_hashable(annotation: Any) -> bool:
    try:
        hash(annotation)
    except TypeError:
        return False
    return True


def _is_context(annotation: Any) -> bool:
    """Whether this is `Context`, perhaps in a union. Its module imports this one, so it is known by name."""
    members = (annotation, *typing.get_args(annotation))
    return any(getattr(one, "__module__", None) == "dibs.app.context" for one in members)


def _unresolved(what: str, error: Exception) -> Unresolved:
    return Unresolved(
        f"{what}: its annotation cannot be evaluated ({error}); import that name when the program runs"
    )


def resolve(function: Any, annotation: Any, scope: Mapping[str, Any], what: str) -> Any:
    """Return the annotation, with any strings in it evaluated where the function was defined."""
    if annotation is EMPTY:
        return Any
    if type(annotation) is type:
        return annotation
    names = dict(scope)
    with contextlib.suppress(TypeError, ValueError):
        names.update(inspect.getclosurevars(function).nonlocals)
    names.update({one.__name__: one for one in getattr(function, "__type_params__", ())})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}), names, True)["value"]
    except Exception as error:
        raise _unresolved(what, error) from None


def returned_by(
    function: Callable[..., Any],
    scope: Mapping[str, Any],
    what: str,
    part: Callable[[Any], Any] = lambda whole: whole,
    on_unresolved: Callable[[Exception], object] = lambda error: None,
) -> codec.Shape:
    """Return the shape of the function's results. Without an annotation, they are kept in their JSON form.

    If only a part of each result is stored, `part` makes its annotation from the function's.
    """
    if isinstance(function, type):
        return shape_of(function, what) if function not in (dict, list) else codec.JSON_FORM
    try:
        interface = callables.interface_of(function)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return codec.JSON_FORM
    try:
        annotation = resolve(interface.source, interface.returns, scope, what)
        if typing.get_origin(annotation) in (Awaitable, Coroutine):
            annotation = (typing.get_args(annotation) or [Any])[-1]
        annotation = part(annotation)
        if annotation in (Any, object, typing.NoReturn, typing.Never) or type(annotation) is typing.TypeVar:
            return codec.JSON_FORM
        return shape_of(annotation, what, codec.LenientShape if interface.changes_result else codec.Shape)
    except Unresolved as error:
        warnings.warn(f"{error}. Until then, the value is read as plain JSON", stacklevel=2)
        on_unresolved(error)
        return codec.JSON_FORM


class Signature:
    """Encodes and decodes one handler's arguments and result.

    Each annotation is evaluated when a value first needs it, so it may name a class that is defined later.
    """

    def __init__(self, name: str, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self._name = name
        self._function = function
        self.scope = scope
        self.interface = self._task_interface(_known_interface(name, function))
        named = [p for p in self.interface.parameters if p.kind is not Parameter.VAR_KEYWORD]
        self._parameters = {p.name: p for p in named}
        self._var_keyword = next(
            (p for p in self.interface.parameters if p.kind is Parameter.VAR_KEYWORD), None
        )
        self._positional = [p.name for p in named if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
        self._pydantic_fields = {p.name: p.default for p in named if codec.is_field(p.default)}
        self.required = frozenset(
            p.name
            for p in named
            if p.default is EMPTY or (p.name in self._pydantic_fields and p.default.is_required())
        )
        # The fewest positional arguments that leave none missing.
        self._fewest_positional = len(self.required) if self.required <= set(self._positional) else math.inf
        self._shapes: dict[str, codec.Shape] = {}
        self.step_shapes: dict[object, codec.Shape] = {}  # See `step_functions.py`.

    def _task_interface(self, interface: Interface) -> Interface:
        """Return the interface that a task's payload must fit, given the function's own."""
        for parameter in interface.parameters:
            if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                raise InvalidTask(
                    f"handler {self._name!r}: arguments are stored by name, so {parameter.name!r} cannot be "
                    "positional-only or *args. If this is a decorator's wrapper, give it @functools.wraps"
                )
        return interface

    @functools.cached_property
    def result(self) -> codec.Shape:
        return returned_by(self._function, self.scope, f"result of {self._name!r}")

    @property
    def shapes(self) -> dict[str, codec.Shape]:
        """Every parameter's shape, to describe it by. One whose annotation cannot be used counts as plain."""
        return {name: self._described(parameter) for name, parameter in self._parameters.items()}

    @property
    def others(self) -> codec.Shape | None:
        """The shape of `**kwargs`, if there is one."""
        return self._described(self._var_keyword) if self._var_keyword else None

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The defaults that have a JSON form, as a payload would hold them."""
        found = {}
        for name, parameter in self._parameters.items():
            default = parameter.default.default if name in self._pydantic_fields else parameter.default
            if name not in self.required:
                with contextlib.suppress(InvalidTask):
                    found[name] = codec.decode(codec.JSON_FORM.encode(default, name, codec.MAX_SIZE))
        return found

    def _described(self, parameter: Parameter) -> codec.Shape:
        try:
            return self._shape(parameter.name)
        except InvalidTask:
            return codec.PLAIN

    def _shape(self, name: str, is_none: bool = False) -> codec.Shape:
        parameter = self._parameters.get(name) or self._var_keyword
        assert parameter is not None
        if shape := self._shapes.get(parameter.name):
            return shape
        what = self._what(parameter.name)
        try:
            annotation = resolve(parameter.source, parameter.annotation(), self.scope, what)
            if _is_context(annotation) and not is_none:
                raise InvalidTask(f"{what}: {_CONTEXT_ADVICE.format(name)}")
            default = parameter.default
            if name in self._pydantic_fields:
                annotation, default = Annotated[annotation, default], default.default
            if default is None and annotation is not Any:
                annotation = typing.Optional[annotation]  # noqa: UP045 (not every annotation has `|`)
            shape = self._shapes[parameter.name] = shape_of(annotation, what)
        except InvalidTask:
            if is_none and parameter.default is None:  # None fits, whatever the annotation means.
                return codec.PLAIN
            raise
        return shape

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
        if self._var_keyword is None and not given.keys() <= self._parameters.keys():
            extra = next(name for name in given if name not in self._parameters)
            takes = ", ".join(self._parameters) or "none"
            raise InvalidTask(f"{self._what(extra)} is unknown; it takes {takes}")
        if not self.required <= given.keys():
            missing = next(name for name in self._parameters if name in self.required and name not in given)
            advice = self._context_advice() + self._decorator_advice()
            raise InvalidTask(f"{self._what(missing)} is missing{advice}")

    def _context_advice(self) -> str:
        """Other queues pass a context as the first argument, which here takes the place of a real one."""
        for name, parameter in self._parameters.items():
            annotation = Any
            with contextlib.suppress(Unresolved):
                annotation = resolve(parameter.source, parameter.annotation(), self.scope, name)
            if name in self.required and (_is_context(annotation) or (name == "ctx" and annotation is Any)):
                return f"; {_CONTEXT_ADVICE.format(name)}"
        return ""

    def _decorator_advice(self) -> str:
        if not self.interface.decorated:
            return ""
        return (
            "; if its decorator supplies it, give the parameter a default, or set the wrapper's __signature__"
        )

    def encode(
        self, kwargs: Mapping[str, Any], limit: int, args: tuple[Any, ...] = ()
    ) -> tuple[bytes, list[str]]:
        """Return the payload, and the ids of the tasks whose `.output` it holds."""
        names = self._positional
        if kwargs or not self._fewest_positional <= len(args) <= len(names):
            fields = self._bind(args, kwargs)
        else:
            # This is the usual call, with only positional arguments. It needs none of `_bind`'s checks.
            fields = {}
            for value in args:
                fields[names[len(fields)]] = value
        shapes = self._shapes
        outputs: list[str] = []
        for name, value in fields.items():
            shape = shapes.get(name) or self._shape(name, value is None)
            if not shape.is_plain(value, limit):
                fields[name] = msgspec.Raw(shape.encode(value, self._what(name), limit, outputs))
        return self._joined(fields, limit), outputs

    def encode_either(
        self, app: refs.TaskSource, arguments: Mapping[str, Any], limit: int
    ) -> tuple[bytes, list[str]]:
        """Do as `encode` does, but also take any argument in its JSON form, as `Task.payload` has it."""
        self._check_names(arguments)
        fields = {}
        outputs: list[str] = []
        for name, value in arguments.items():
            shape, what = self._shape(name, value is None), self._what(name)
            try:
                data = shape.encode(value, what, limit, outputs)
            except InvalidTask as error:
                known = len(outputs)
                try:
                    data = codec.PLAIN.encode(value, what, limit, outputs)
                    # A parent's result is checked against the annotation only once it is there.
                    if len(outputs) == known:
                        refs.decode(app, shape, data)
                except Exception:
                    raise error from None
            fields[name] = msgspec.Raw(data)
        return self._joined(fields, limit), outputs

    def _joined(self, fields: Mapping[str, Any], limit: int) -> bytes:
        try:
            payload = _encode(fields)
        except UnicodeError:
            raise InvalidTask(f"payload of {self._name!r} has a name that is not valid text") from None
        if len(payload) > limit:
            raise codec.too_large(f"payload of {self._name!r}", limit, len(payload))
        return payload

    def decode(self, app: refs.TaskSource, payload: bytes) -> dict[str, Any]:
        """Return the keyword arguments. Raises `InvalidTask` for a misfit, or one of `codec.UNREADABLE`."""
        _ = self.result  # An annotation that cannot be used must show before the handler has had any effect.
        if payload == b"{}" and not self.required:
            return {}
        fields = _split(payload)
        if fields.keys() != self._parameters.keys():
            self._check_names(fields)
        has_markers = b'"$' in payload
        arguments = {}
        for name, data in fields.items():
            shape = self._shapes.get(name) or self._shape(name, bytes(data) == b"null")
            try:
                arguments[name] = (
                    refs.decode(app, shape, bytes(data)) if has_markers else shape.decode_own(data)
                )
            except Exception as error:
                raise InvalidTask(f"{self._what(name)} does not fit its annotation: {error}") from None
        return arguments

    def split(self, arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Divide decoded arguments into the positional and keyword arguments of a call."""
        keywords = dict(arguments)
        for name, field in self._pydantic_fields.items():
            if name not in keywords:  # The function's own default would be the Field object.
                keywords[name] = field.get_default(call_default_factory=True)
        leading = []
        for name in self._positional if self.interface.by_position else ():
            if name not in keywords:
                break
            leading.append(keywords.pop(name))
        return leading, keywords

    @property
    def takes_keywords(self) -> bool:
        """Whether the function can be called with the decoded arguments as they are, without `split`."""
        return not (self._pydantic_fields or self.interface.by_position)


def _known_interface(name: str, function: Callable[..., Any]) -> Interface:
    try:
        interface = callables.interface_of(function)
    except (TypeError, ValueError) as error:
        raise InvalidTask(
            f"handler {name!r}: its parameters are unknown ({error}); call it from a def"
        ) from None
    if interface.takes_instance:
        raise InvalidTask(
            f"handler {name!r} is a method, and a task has no {interface.parameters[0].name} to call it on: "
            "make it a function, put @staticmethod below @app.task, or register a bound method, as in "
            "app.task(instance.method)"
        )
    return interface
