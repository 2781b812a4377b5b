"""The API's OpenAPI description, made from the operations that also make its routes."""

from collections.abc import Sequence
from typing import Any

import msgspec

from joulemesh_collector.service.auth.access import who_may
from joulemesh_collector.service.http.operations import DOCUMENTS, Operation
from joulemesh_collector.service.http.shapes import Refusal
from joulemesh_proto import __version__

_REFERENCE = "#/components/schemas/{name}"
_RUN = {
    "name": "run",
    "in": "path",
    "required": True,
    "description": "An id, or a percent-encoded name for the newest run of that name.",
    "schema": {"type": "string"},
}


def description(operations: Sequence[Operation]) -> bytes:
    named = (t for each in operations for t in (each.body, each.gives) if isinstance(t, type))
    types = list(dict.fromkeys([Refusal, *named]))
    made, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    as_json = {t: {"application/json": {"schema": s}} for t, s in zip(types, made, strict=True)}
    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        content: dict[str, Any] = as_json.get(each.gives) or {each.gives: {}}
        if hasattr(each.query, "format"):
            content = content | {kind: {} for kind in DOCUMENTS.values()}
        described: dict[str, Any] = {
            "operationId": each.endpoint.__name__,
            "summary": each.summary,
            "description": f"For {who_may(each.action) if each.action else 'anybody'}.",
            "parameters": [_RUN] * ("{run}" in each.path) + _parameters(each.query),
            "security": [{"token": []}, {"certificate": []}] if each.action else [],
            "responses": {
                str(each.status): {"description": "The answer.", "content": content},
                "default": {"description": "Why it was refused.", "content": as_json[Refusal]},
            },
        }
        if each.body:
            described["requestBody"] = {"required": True, "content": as_json[each.body]}
        paths.setdefault(each.path, {})[each.method.lower()] = described
    schemes = {"token": {"type": "http", "scheme": "bearer"}, "certificate": {"type": "mutualTLS"}}
    about = "Units are SI. What is unknown is null, never 0."
    return msgspec.json.encode(
        {
            "openapi": "3.1.0",
            "info": {"title": "joulemesh", "version": __version__, "description": about},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": schemes},
        }
    )


def _parameters(query: type[msgspec.Struct] | None) -> list[dict[str, Any]]:
    fields = msgspec.json.schema(query)["$defs"][query.__name__]["properties"] if query else {}
    return [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
