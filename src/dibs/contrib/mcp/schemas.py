"""JSON Schemas of tools and of handlers."""

from __future__ import annotations

import inspect
import pathlib
from typing import Any

import msgspec

from dibs import Handler, InvalidTask

Schema = dict[str, Any]


def _schemas(annotations: list[Any]) -> tuple[list[Schema], Schema]:
    """One for each annotation, and the `$defs` that they refer to."""
    nested: Schema = {}

    def custom(kind: type) -> Schema:
        if hasattr(kind, "model_json_schema"):
            # Under names of their own, since a struct or another model may use a class of the same name.
            prefix = f"{kind.__module__}.{kind.__name__}"
            schema: Schema = kind.model_json_schema(ref_template=f"#/$defs/{prefix}.{{model}}")
            nested.update({f"{prefix}.{name}": one for name, one in schema.pop("$defs", {}).items()})
            return schema
        return {"type": "string"} if issubclass(kind, pathlib.PurePath) else {"title": kind.__name__}

    found, components = msgspec.json.schema_components(annotations, schema_hook=custom)
    return list(found), {**components, **nested}


def _whole(schema: Schema, defs: Schema) -> Schema:
    return {**schema, "$defs": defs} if defs else schema


def of_tool(tool: type) -> Schema:
    _, defs = _schemas([tool])
    schema = defs.pop(tool.__name__)
    return _whole({key: value for key, value in schema.items() if key not in ("title", "description")}, defs)


def of_payload(handler: Handler[Any, Any, Any]) -> Schema:
    signature = handler._signature
    shapes = [*signature.shapes.values(), *filter(None, [signature.others])]
    found, defs = _schemas([shape.annotation for shape in shapes])
    defaults = {name: {"default": value} for name, value in signature.defaults.items()}
    schema = {
        "type": "object",
        "properties": {
            name: {**one, **defaults.get(name, {})}
            for name, one in zip(signature.shapes, found, strict=False)
        },
        "required": [name for name in signature.shapes if name in signature.required],
        "additionalProperties": found[-1] if signature.others else False,
    }
    return _whole(schema, defs)


def of_enqueue(enqueue: Schema, handler: Handler[Any, Any, Any]) -> Schema:
    """The schema of the `enqueue` tool, narrowed to one handler and the options that are most needed."""
    payload = of_payload(handler)
    defs = payload.pop("$defs", {})
    options = {name: enqueue["properties"][name] for name in ("key", "priority", "delay", "after")}
    required = ["payload"] if payload["required"] else []
    return _whole({**enqueue, "properties": {"payload": payload, **options}, "required": required}, defs)


def describe(handler: Handler[Any, Any, Any]) -> dict[str, Any]:
    (result,), defs = _schemas([handler._signature.result.annotation])
    return {
        "name": handler.name,
        "description": inspect.cleandoc(handler.__doc__ or ""),
        "queue": handler._options.queue,
        "payload": of_payload(handler),
        "result": _whole(result, defs),
    }


def check_result(handler: Handler[Any, Any, Any], result: Any) -> None:
    """Whoever waits for the task will decode its result by the handler's annotation."""
    try:
        handler._signature.result.decode(msgspec.json.encode(result))
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise InvalidTask(f"result of {handler.name!r} does not fit its annotation: {error}") from None
