"""JSON Schemas of tools and of handlers."""

from __future__ import annotations

import inspect
import pathlib
from typing import Any

import msgspec

from dibs import Handler
from dibs.app.introspection import HandlerDescription

Schema = dict[str, Any]


def _schemas(annotations: list[Any]) -> tuple[list[Schema], Schema]:
    """Return a schema for each annotation, and the `$defs` that they refer to."""
    nested: Schema = {}

    def custom(kind: type) -> Schema:
        if hasattr(kind, "model_json_schema"):
            # Its definitions get a prefix, since a struct or another model may use the same class name.
            prefix = f"{kind.__module__}.{kind.__name__}"
            schema: Schema = kind.model_json_schema(ref_template=f"#/$defs/{prefix}.{{model}}")
            nested.update({f"{prefix}.{name}": one for name, one in schema.pop("$defs", {}).items()})
            return schema
        return {"type": "string"} if issubclass(kind, pathlib.PurePath) else {"title": kind.__name__}

    found, components = msgspec.json.schema_components(annotations, schema_hook=custom)
    return list(found), {**components, **nested}


def _with_defs(schema: Schema, defs: Schema) -> Schema:
    return {**schema, "$defs": defs} if defs else schema


def of_tool(tool: type) -> Schema:
    _, defs = _schemas([tool])
    schema = defs.pop(tool.__name__)
    return _with_defs(
        {key: value for key, value in schema.items() if key not in ("title", "description")}, defs
    )


def of_payload(handler: Handler[Any, Any, Any]) -> Schema:
    described = HandlerDescription(handler)
    found, defs = _schemas([*described.arguments.values(), described.others])
    defaults = {name: {"default": value} for name, value in described.defaults.items()}
    schema = {
        "type": "object",
        "properties": {
            name: {**one, **defaults.get(name, {})}
            for name, one in zip(described.arguments, found, strict=False)
        },
        "required": [name for name in described.arguments if name in described.required],
        "additionalProperties": found[-1] if described.takes_others else False,
    }
    return _with_defs(schema, defs)


def of_enqueue(enqueue: Schema, handler: Handler[Any, Any, Any]) -> Schema:
    """Return the schema of the `enqueue` tool, narrowed to one handler and the commonest options."""
    payload = of_payload(handler)
    defs = payload.pop("$defs", {})
    options = {name: enqueue["properties"][name] for name in ("key", "priority", "delay", "after")}
    required = ["payload"] if payload["required"] else []
    narrowed = {**enqueue, "properties": {"payload": payload, **options}, "required": required}
    narrowed.pop("$defs", None)  # Those belong to the options that are left out.
    return _with_defs(narrowed, defs)


def describe(handler: Handler[Any, Any, Any]) -> dict[str, Any]:
    described = HandlerDescription(handler)
    (result,), defs = _schemas([described.result])
    return {
        "name": handler.name,
        "description": inspect.cleandoc(handler.__doc__ or ""),
        "queue": described.template().queue,
        "payload": of_payload(handler),
        "result": _with_defs(result, defs),
    }
