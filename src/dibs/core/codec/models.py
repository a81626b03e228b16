"""pydantic's models, types and constraints. pydantic is imported only once an annotation needs it."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Annotated, Any

_SERIALIZERS = {"PlainSerializer", "WrapSerializer", "EncodedBytes", "EncodedStr", "Json"}
# These say how to parse input, and a constraint is checked on a value that is already decoded.
_PARSING_OPTIONS = {"Strict", "Discriminator", "Tag", "InstanceOf", "SkipValidation"}
_MODULES_PYDANTIC_KNOWS = {"builtins", "datetime", "decimal", "uuid", "pathlib"}


def is_model(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def is_dataclass(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) and "__pydantic_validator__" in vars(kind)


def is_type(kind: Any) -> bool:
    """Whether only pydantic can read and write the class, as with `HttpUrl`."""
    return (
        isinstance(kind, type)
        and hasattr(kind, "__get_pydantic_core_schema__")
        and not (is_model(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, Enum))
    )


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def is_field(value: Any) -> bool:
    """Whether the value came from `pydantic.Field()`."""
    return _is_from(value, "pydantic") and hasattr(value, "is_required")


def _is_from(value: Any, *packages: str) -> bool:
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)


@functools.lru_cache(maxsize=1024)
def adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


@functools.lru_cache(maxsize=1024)
def _accepting_field_names(validate: Callable[..., Any]) -> Callable[..., Any]:
    """Make a validator accept fields by name as well as by alias, as pydantic can from 2.11.

    A field whose alias is only for validation is written under its name.
    """
    if "by_name" in inspect.signature(validate).parameters:
        return functools.partial(validate, by_name=True)
    return validate


def read(kind: Any, data: bytes) -> Any:
    validate = kind.model_validate_json if is_model(kind) else adapter(kind).validate_json
    return _validated(_accepting_field_names(validate), data)


def build_dataclass(kind: Any, fields: dict[str, Any]) -> Any:
    validate = _accepting_field_names(adapter(kind).validate_python)
    # In strict mode, pydantic would accept only an instance and not a dict of its fields.
    return _validated(functools.partial(validate, strict=False), fields)


def _validated(validate: Callable[[Any], Any], value: Any, skip: int = 0) -> Any:
    """Validate, raising a plain `ValueError`. pydantic's message quotes the input, which may be a secret."""
    from pydantic import ValidationError

    try:
        return validate(value)
    except ValidationError as error:
        faults = [(".".join(map(str, one["loc"][skip:])), one["msg"]) for one in error.errors()[:5]]
        raise ValueError("; ".join(f"{at}: {text}" if at else text for at, text in faults)) from None
    except Exception as error:
        raise ValueError(f"its validator raised {type(error).__name__}: {error}") from None


def _rules(metadata: Iterable[Any]) -> list[Any]:
    flat = [rule for item in metadata for rule in (item.metadata if is_field(item) else [item])]
    return [
        rule
        for rule in flat
        if _is_from(rule, "pydantic", "annotated_types") or hasattr(rule, "__get_pydantic_core_schema__")
    ]


def serializers(metadata: Iterable[Any]) -> list[str]:
    return [name for rule in _rules(metadata) if (name := type(rule).__name__) in _SERIALIZERS]


def constraints(metadata: Iterable[Any]) -> list[Any]:
    """Return the items of an `Annotated` that can refuse a value."""
    return [
        rule
        for rule in _rules(metadata)
        if type(rule).__name__ not in _SERIALIZERS | _PARSING_OPTIONS and not hasattr(rule, "union_mode")
    ]


def checker(rules: list[Any]) -> Callable[[Any], None]:
    """Return a function that raises `ValueError` for a value that breaks one of the rules."""
    if importlib.util.find_spec("pydantic") is None:
        warnings.warn(f"dibs does not check {rules}: install pydantic, or use msgspec.Meta", stacklevel=2)
        return lambda value: None
    import pydantic

    rules = [
        pydantic.AfterValidator(functools.partial(_check_zone, rule.tz))
        if type(rule).__name__ == "Timezone"
        else rule
        for rule in rules
    ]

    @functools.cache
    def validator(kind: type) -> Any:
        # The value's parts are checked already, so pydantic is told only its outermost type.
        known = kind.__module__.partition(".")[0] in _MODULES_PYDANTIC_KNOWS or is_type(kind)
        annotation: Any = Annotated[(kind if known else Any, *rules)]
        # The annotation is put inside a tuple, because pydantic takes no config for some types.
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        return pydantic.TypeAdapter(tuple[annotation], config=config).validate_python

    def check(value: Any) -> None:
        if value is None:
            return
        kind: Any = type(value)
        (checked,) = _validated(lambda one: validator(kind)(one), (value,), skip=1)
        if checked is not value and checked != value:
            warnings.warn(
                f"dibs passes a value on as it was given, so the change that {rules} makes is ignored; "
                "make it in the handler, or in a field of a pydantic model",
                stacklevel=2,
            )

    return check


def _check_zone(zone: Any, value: Any) -> Any:
    """Check `annotated_types.Timezone`, which pydantic skips. Only offsets are stored, so any zone passes."""
    if (zone is None) != (value.utcoffset() is None):
        raise ValueError("it must have no time zone" if zone is None else "it must have a time zone")
    return value
