"""Taking an annotation apart."""

from __future__ import annotations

import collections
import dataclasses
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec

_QUALIFIERS = {"Required", "NotRequired", "ReadOnly", "Final"}
_CONTAINERS = (list, set, frozenset, tuple, dict, collections.deque, collections.OrderedDict)


def origin_of(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (typing.Union, types.UnionType)


def union_of(members: Iterable[Any]) -> Any:
    return typing.Union[tuple(members)]  # noqa: UP007 (not every annotation has `|`)


def is_container(annotation: Any) -> bool:
    origin = get_origin(annotation)
    is_abstract = getattr(origin, "__module__", "") == "collections.abc" and origin is not Callable
    return origin in _CONTAINERS or is_abstract


def meaning_of(annotation: Any) -> Any:
    """Return what an alias, a NewType or a bounded TypeVar stands for, or else the annotation itself."""
    origin = origin_of(annotation)
    if origin is Annotated:
        return annotation
    if type(origin).__name__ == "TypeAliasType":  # The class may be typing's or that of typing_extensions.
        return _with_arguments(origin.__value__, origin.__type_params__, get_args(annotation))
    if isinstance(annotation, TypeVar):
        return annotation.__bound__ or annotation
    return getattr(annotation, "__supertype__", annotation)


def _with_arguments(annotation: Any, parameters: Iterable[Any], arguments: Iterable[Any]) -> Any:
    given = dict(zip(parameters, arguments, strict=False))
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and get_origin(annotation) and getattr(annotation, "__parameters__", ()):
        return annotation[tuple(given.get(one, one) for one in annotation.__parameters__)]
    return annotation


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    annotation: Any
    required: bool
    keyword: str | None  # Its name in the class's constructor, if that takes it.


def record_fields(annotation: Any) -> list[Field] | None:
    """Return the fields of a dataclass, attrs class, struct, NamedTuple or TypedDict, and otherwise None."""
    kind = origin_of(annotation)
    if not isinstance(kind, type):
        return None
    found: list[tuple[str, bool, str | None]]
    if dataclasses.is_dataclass(kind):
        found = [
            # The default and the factory are the same object only if both are MISSING.
            (f.name, f.init and f.default is f.default_factory, f.name if f.init else None)
            for f in dataclasses.fields(kind)
        ]
    elif hasattr(kind, "__attrs_attrs__"):
        # The constructor reports a field that is missing.
        found = [(f.name, False, f.alias if f.init else None) for f in kind.__attrs_attrs__]
    elif issubclass(kind, msgspec.Struct):
        found = [(f.name, f.required, f.name) for f in msgspec.structs.fields(kind)]
    elif issubclass(kind, tuple) and hasattr(kind, "_field_defaults"):
        found = [(name, name not in kind._field_defaults, name) for name in kind._fields]  # type: ignore[attr-defined]
    elif issubclass(kind, dict) and hasattr(kind, "__required_keys__"):
        found = [(name, _is_required_key(kind, name), name) for name in typing.get_type_hints(kind)]
    else:
        return None
    local_names = {one.__name__: one for one in getattr(kind, "__type_params__", ())} or None
    annotations_by_name = typing.get_type_hints(kind, localns=local_names, include_extras=True)
    parameters, arguments = getattr(kind, "__parameters__", ()), get_args(annotation)
    return [
        Field(
            name,
            _with_arguments(_unqualified(annotations_by_name.get(name, Any)), parameters, arguments),
            required,
            keyword,
        )
        for name, required, keyword in found
    ]


def _unqualified(annotation: Any) -> Any:
    while getattr(origin := origin_of(annotation), "_name", None) in _QUALIFIERS:
        annotation = Any if origin is annotation else get_args(annotation)[0]
    return annotation


def _is_required_key(kind: Any, name: str) -> bool:
    # `__required_keys__` cannot see a qualifier inside an annotation that is a string.
    qualifier = get_origin(typing.get_type_hints(kind, include_extras=True)[name])
    return qualifier is typing.Required or (
        qualifier is not typing.NotRequired and name in kind.__required_keys__
    )


def walk(annotation: Any) -> Iterator[Any]:
    """Yield the annotation and each one inside it, once."""
    found = [annotation]
    for one in found:
        yield one
        for part in _parts(one):
            if part not in found:
                found.append(part)


def _parts(annotation: Any) -> Iterable[Any]:
    if (meaning := meaning_of(annotation)) is not annotation:
        return [meaning]
    if get_origin(annotation) is Annotated:
        return [annotation.__origin__]
    if is_union(annotation) or is_container(annotation):
        return get_args(annotation)
    try:
        return [field.annotation for field in record_fields(annotation) or ()]
    except NameError:  # msgspec reports the undefined name, if it needs it too.
        return ()


def name_of(annotation: Any) -> str:
    """Return the name for a union's tag. It is the same in every process, and if the class is moved."""
    if get_origin(annotation) is Annotated:
        return name_of(annotation.__origin__)
    if is_union(annotation):
        return "|".join(sorted(map(name_of, get_args(annotation))))
    name = getattr(origin_of(annotation), "__name__", None) or repr(annotation)
    return f"{name}[{','.join(map(name_of, get_args(annotation)))}]" if get_args(annotation) else name
