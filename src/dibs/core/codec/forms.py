"""Reading JSON by an annotation.

msgspec does the reading. Each part of an annotation that it would refuse or leave unchecked is replaced by
a `_Reader` class, for which msgspec calls back into this module.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import pathlib
from collections.abc import Callable, Iterable, Mapping
from types import GenericAlias, NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec

from dibs.core.codec import models, typeinfo
from dibs.core.codec.markers import MEMBER, VALUE, Output, Portable, is_tagged
from dibs.core.codec.roundtrip import checked_json, compare
from dibs.core.codec.values import ADDRESSES, HasOutput, Refusal, decode, encode, fields_of, numpy_base

_JSON_TYPES = (NoneType, bool, int, float, str, list, dict)
_Convert = Callable[[Any], Any]


def _unchanged(value: Any) -> Any:
    return value


class _Reader(type):
    """Stands for part of an annotation. msgspec does not know it, so it calls `_decode_other`."""

    read: _Convert  # It takes decoded JSON.

    def __instancecheck__(cls, instance: object) -> bool:
        return True  # msgspec checks that its hook returned an instance of this class.


def _reader(read: _Convert) -> type:
    return _Reader("Reader", (), {"read": staticmethod(read)})


@dataclasses.dataclass
class Form:
    """How the values of one annotation are read and written."""

    for_decoder: Any  # The annotation that msgspec decodes by, which may hold `_Reader` classes.
    for_schema: Any  # The nearest annotation that msgspec can describe in a JSON schema.
    tag: _Convert = _unchanged  # Returns what to encode for a value, with the tags that its unions need.

    @functools.cached_property
    def decode(self) -> Callable[[bytes | msgspec.Raw], Any]:
        return msgspec.json.Decoder(self.for_decoder, dec_hook=_decode_other).decode

    def read(self, value: Any) -> Any:
        try:
            return self.decode(encode(value))
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None


def _decode_other(annotation: Any, value: Any) -> Any:
    """Decode a type that msgspec does not know. msgspec calls this with the plain JSON value."""
    kind = typeinfo.origin_of(annotation)
    if isinstance(kind, _Reader):
        return kind.read(value)
    if kind is object:
        return value
    if kind in (Iterable, collections.deque):  # msgspec reads Sequence and Collection as lists, but not these
        items = Form(GenericAlias(list, get_args(annotation) or Any), list).read(value)
        return items if kind is Iterable else kind(items)
    if kind in (collections.OrderedDict, collections.Counter):
        return kind(Form(GenericAlias(dict, (*get_args(annotation), Any, Any)[:2]), dict).read(value))
    if models.is_model(kind):
        return models.read(kind, encode(value))
    if isinstance(kind, type) and issubclass(kind, Portable):
        return kind._from_json(value, annotation)
    if isinstance(kind, type) and issubclass(kind, (pathlib.PurePath, *ADDRESSES)):
        return kind(msgspec.convert(value, str))
    if base := numpy_base(kind):
        try:
            return kind(msgspec.convert(value, base))
        except OverflowError as error:
            raise ValueError(str(error)) from None
    raise TypeError(f"{getattr(kind, '__name__', kind)} cannot be read from JSON")


def _msgspec_refuses(annotation: Any) -> bool:
    try:
        msgspec.json.Decoder(annotation)
    except (TypeError, RecursionError):
        return True
    return False


def is_ambiguous(annotation: Any) -> bool:
    """Whether this is a union whose members JSON alone may not tell apart."""
    return typeinfo.is_union(annotation) and _msgspec_refuses(annotation)


def _needs_reader(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return bool(models.constraints(annotation.__metadata__))
    kind = typeinfo.origin_of(annotation)
    return is_ambiguous(annotation) or _is_pydantic_type(kind) or models.is_dataclass(kind)


def _is_pydantic_type(kind: Any) -> bool:
    if not models.is_type(kind) or issubclass(kind, pathlib.PurePath):
        return False
    return typeinfo.record_fields(kind) is None


def form_of(annotation: Any, enclosing: tuple[tuple[Any, Form], ...] = ()) -> Form:
    """Return the annotation's form. `enclosing` holds those still being built, for recursive types."""
    if not any(map(_needs_reader, typeinfo.walk(annotation))):
        return Form(annotation, annotation)
    for outer, unfinished in enclosing:
        if outer == annotation:
            return _deferred(unfinished)
    form = Form(Any, Any)
    built = _build(annotation, functools.partial(form_of, enclosing=(*enclosing, (annotation, form))))
    form.for_decoder, form.for_schema, form.tag = built.for_decoder, built.for_schema, built.tag
    return form


def _deferred(form: Form) -> Form:
    """Refer to a form that is still being built. Its fields are looked up only when a value is read or
    written.
    """
    return Form(_reader(form.read), Any, lambda value: form.tag(value))


def _build(annotation: Any, inner: Callable[[Any], Form]) -> Form:
    if (meaning := typeinfo.meaning_of(annotation)) is not annotation:
        return inner(meaning)
    if get_origin(annotation) is Annotated:
        return _constrained(inner(annotation.__origin__), annotation.__metadata__)
    if typeinfo.is_union(annotation):
        union = _Union(annotation, inner)
        return Form(_reader(union.read), union.for_schema, union.tag)
    if typeinfo.is_container(annotation):
        return _container(get_origin(annotation), [inner(part) for part in get_args(annotation)])
    if (fields := typeinfo.record_fields(annotation)) is not None:
        return _record(annotation, fields, [inner(field.annotation) for field in fields])
    return Form(_reader(lambda value: models.read(annotation, encode(value))), annotation)


def _constrained(base: Form, metadata: tuple[Any, ...]) -> Form:
    """Add the constraints of an `Annotated` to a form. msgspec checks its own, and pydantic the others."""
    if own := [item for item in metadata if isinstance(item, msgspec.Meta)]:
        base = Form(Annotated[(base.for_decoder, *own)], Annotated[(base.for_schema, *own)], base.tag)
    if not (rules := models.constraints(metadata)):
        return base
    check = models.checker(rules)
    _ = base.decode  # An annotation that msgspec cannot use must show now, and not as a bad value.

    def read(value: Any) -> Any:
        check(found := base.read(value))
        return found

    return Form(_reader(read), base.for_schema, base.tag)


def _container(origin: Any, parts: list[Form]) -> Form:
    for_decoder = [part.for_decoder for part in parts]
    is_mapping = issubclass(origin, Mapping)
    if is_mapping and isinstance(for_decoder[0], _Reader):
        for_decoder[0] = _reader(functools.partial(_read_key, parts[0]))

    def tag(value: Any) -> Any:
        if is_mapping and isinstance(value, dict):
            return {key: parts[-1].tag(item) for key, item in value.items()}
        if is_mapping or not isinstance(value, list | tuple | set | frozenset | collections.deque):
            return value
        if origin is tuple and for_decoder[-1] is not ... and len(value) == len(parts):
            return [part.tag(item) for part, item in zip(parts, value, strict=True)]
        return [parts[0].tag(item) for item in value]

    for_schema = tuple(part.for_schema for part in parts)
    return Form(GenericAlias(origin, tuple(for_decoder)), GenericAlias(origin, for_schema), tag)


def _read_key(form: Form, key: str) -> Any:
    """Read a key of a mapping. JSON spells every key as a string, so a number is tried next."""
    try:
        return form.read(key)
    except ValueError as error:
        try:
            number = msgspec.json.decode(key, type=int | float)
        except msgspec.DecodeError:
            raise error from None
    return form.read(number)


def _record(annotation: Any, fields: list[typeinfo.Field], forms: list[Form]) -> Form:
    """Return the form of a dataclass or the like.

    A class's own annotations cannot be replaced by readers, so a struct with the same JSON is decoded in its
    place, and the instance is built from that.
    """
    kind = typeinfo.origin_of(annotation)
    layout: dict[str, Any] = {"array_like": issubclass(kind, tuple)}
    if issubclass(kind, msgspec.Struct):
        copied = ("array_like", "tag", "tag_field", "forbid_unknown_fields")
        layout = {option: getattr(kind.__struct_config__, option) for option in copied}
        layout["rename"] = dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True))
    pairs = list(zip(fields, forms, strict=True))
    columns = [
        (f.name, form.for_decoder, msgspec.NODEFAULT if f.required else msgspec.UNSET) for f, form in pairs
    ]
    struct = msgspec.defstruct(kind.__name__, columns, kw_only=True, **layout)
    stand_in = Form(struct, struct)

    def read(value: Any) -> Any:
        found = msgspec.structs.asdict(stand_in.read(value))
        given = [(field, found[field.name]) for field in fields if found[field.name] is not msgspec.UNSET]
        if issubclass(kind, dict):  # A TypedDict's keys keep the order that they were sent in.
            return {key: found[key] for key in value if key in found}
        return _instance(kind, given)

    def tag(value: Any) -> Any:
        if issubclass(kind, dict) and isinstance(value, dict):
            tags = {field.name: form.tag for field, form in pairs}
            return {key: tags.get(key, _unchanged)(item) for key, item in value.items()}
        if type(value) is not kind:
            return value
        return struct(**{field.name: form.tag(getattr(value, field.name)) for field, form in pairs})

    for_schema = annotation
    if _msgspec_refuses(annotation):
        described = [
            (name, form.for_schema, default) for (name, _, default), form in zip(columns, forms, strict=True)
        ]
        for_schema = msgspec.defstruct(
            kind.__name__, described, kw_only=True, module=kind.__module__, **layout
        )
    return Form(_reader(read), for_schema, tag)


def _instance(kind: Any, given: list[tuple[typeinfo.Field, Any]]) -> Any:
    keywords = {field.keyword: item for field, item in given if field.keyword}
    if issubclass(kind, tuple | msgspec.Struct):
        return kind(**keywords)
    is_plain_dataclass = dataclasses.is_dataclass(kind) and not models.is_dataclass(kind)
    if is_plain_dataclass:  # It is built as msgspec builds one, since its __init__ may take other arguments.
        made = object.__new__(kind)
        for declared in dataclasses.fields(kind):
            if declared.default_factory is not dataclasses.MISSING:
                object.__setattr__(made, declared.name, declared.default_factory())
            elif declared.default is not dataclasses.MISSING:
                object.__setattr__(made, declared.name, declared.default)
    else:
        made = models.build_dataclass(kind, keywords) if models.is_dataclass(kind) else kind(**keywords)
    # A stored value has been through the class's converters once already, so it is set as it is.
    for field, item in given:
        object.__setattr__(made, field.name, item)
    if is_plain_dataclass and hasattr(made, "__post_init__"):
        made.__post_init__()
    return made


class _Union:
    """Reads a value as the first member that fits it, and tags a value that this would misread."""

    def __init__(self, annotation: Any, inner: Callable[[Any], Form]) -> None:
        # Python caches unions without regard to their order, so the order that was written may be lost.
        ordered = sorted(get_args(annotation), key=_rank)
        self._members = [(typeinfo.name_of(member), inner(member)) for member in ordered]
        self._classes = [_class_of(member) for member in ordered]
        self._ambiguous = is_ambiguous(annotation)
        self.for_schema = typeinfo.union_of(form.for_schema for _, form in self._members)
        if _msgspec_refuses(self.for_schema):
            self.for_schema = typeinfo.union_of(_json_type(form.for_schema) for _, form in self._members)

    def read(self, value: Any) -> Any:
        members = self._members
        if self._ambiguous and is_tagged(value):
            # A tag from another annotation, as on a parent's result, may name no member of this one.
            members = [member for member in members if member[0] == value[MEMBER]] or members
            value = value[VALUE]
        fits, faults = [], []
        for name, form in members:
            try:
                found = form.read(value)
            except ValueError as error:
                faults += [] if name == "NoneType" else [(name, error)]
                continue
            # A class ignores the keys that it does not know, so a later one may fit better.
            if not (ignored := _ignored_keys(value, found)):
                return found
            fits.append((ignored, found))
        if fits:
            return min(fits, key=lambda fit: fit[0])[1]
        if len(faults) == 1:
            raise faults[0][1]
        raise ValueError("; ".join(f"as {name}: {error}" for name, error in faults))

    def tag(self, value: Any) -> Any:
        """Return the value's plain JSON if `read` gives it back, and otherwise that JSON with a tag."""
        if type(value) is Output or value is None:
            return value
        exact = [m for m, kind in zip(self._members, self._classes, strict=True) if kind is type(value)]
        refusals = []
        for name, form in (*exact, *(member for member in self._members if member not in exact)):
            try:
                written = form.tag(value)
                data = checked_json(value, written, form.decode, math.inf)
            except HasOutput:
                return written
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            with contextlib.suppress(Refusal, ValueError):
                back = self.read(decode(data))
                compare(value, back)
                if type(back) is type(value) or not exact:
                    return msgspec.Raw(data)
            if self._ambiguous:
                return {MEMBER: name, VALUE: msgspec.Raw(data)}
        if exact and refusals:
            raise refusals[0]
        return value


def _class_of(annotation: Any) -> Any:
    while (meaning := typeinfo.meaning_of(annotation)) is not annotation:
        annotation = meaning
    if get_origin(annotation) is Annotated:
        return _class_of(annotation.__origin__)
    return typeinfo.origin_of(annotation)


def _rank(member: Any) -> tuple[int, str]:
    """Order a union's members with JSON's own types first, so that plain JSON is read as itself, untagged."""
    kind = _class_of(member)
    if not isinstance(kind, type):  # It is a Literal or the like.
        return 0, typeinfo.name_of(member)
    return _JSON_TYPES.index(kind) if kind in _JSON_TYPES else len(_JSON_TYPES), typeinfo.name_of(member)


def _ignored_keys(value: Any, found: Any) -> int:
    """Count the keys of a JSON object that were dropped in reading it as `found`."""
    if type(value) is not dict or (not isinstance(found, dict) and fields_of(found) is None):
        return 0
    written = found if isinstance(found, dict) else decode(encode(found))
    return max(0, len(value) - len(written)) if isinstance(found, dict) else len(value.keys() - set(written))


def _json_type(annotation: Any) -> Any:
    """Return the JSON type that an annotation's values are written as, for a schema."""
    kind = _class_of(annotation)
    if kind in _JSON_TYPES or kind is Any:
        return kind
    if not isinstance(kind, type):
        return typeinfo.union_of(
            type(one) if type(one) in _JSON_TYPES else Any for one in get_args(annotation) or [...]
        )
    if issubclass(kind, Mapping | Portable) or models.is_model(kind):
        return dict
    if issubclass(kind, tuple | set | frozenset) or typeinfo.is_container(annotation):
        return list
    if typeinfo.record_fields(annotation) is not None:
        return dict
    return numpy_base(kind) or (int if issubclass(kind, int) else str)
