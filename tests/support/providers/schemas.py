"""The subsets of JSON Schema that providers enforce. Each function names the first thing outside its subset."""

_MAPS = ("properties", "$defs", "definitions")
_HOLDERS = ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties")
_LOGIC = {"oneOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas"}
_COLLECTIONS = {"uniqueItems", "contains", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems"}
_TYPED = {"type", "anyOf", "allOf", "$ref", "enum", "const"}


def outside_openai(schema, strict):
    if schema.get("type") != "object":
        return f"schema must be a JSON Schema of 'type: \"object\"', got 'type: \"{schema.get('type')}\"'."
    if not strict:
        return dangling(schema)
    for node in _nodes(schema):
        if banned := node.keys() & (_LOGIC | _COLLECTIONS | {"allOf"}):
            return f"'{min(banned)}' is not permitted."
        if not node.keys() & _TYPED:
            return "schema must have a 'type' key."
        if "$ref" in node and (beside := node.keys() - {"$ref"}):
            return f"$ref cannot have keywords {beside}."
        if _is(node, "array") and not node.keys() & {"items", "prefixItems"}:
            return "array schema missing items."
        if _is(node, "object") and node.get("additionalProperties") is not False:
            return "'additionalProperties' is required to be supplied and to be false."
        if set(node.get("required", ())) != set(node.get("properties", ())):
            return "'required' is required to be supplied and to be an array including every key in properties."
    return dangling(schema)


def outside_anthropic(schema, lengths=False):
    """Bedrock takes `lengths` of strings, which Anthropic does not."""
    for node in _nodes(schema):
        banned = node.keys() & (_LOGIC | _COLLECTIONS | _BOUNDS | (set() if lengths else {"minLength", "maxLength"}))
        if banned:
            return f"For '{node.get('type')}' type, property '{min(banned)}' is not supported"
        if not node.keys() & _TYPED:
            return "Schema type is missing"
        if node.get("minItems", 0) > 1:
            return "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
        if _is(node, "object") and node.get("additionalProperties") is not False:
            return "For 'object' type, 'additionalProperties' must be explicitly set to false"
    return dangling(schema) or (
        "Circular reference detected in schema definitions" if _recurs(schema, schema) else None
    )


def outside_openapi(schema):
    """Gemini's `responseSchema` and `parameters`. Its two fields for JSON Schema ignore what they do not know."""
    for node in _nodes(schema):
        banned = node.keys() & {"$ref", "$defs", "$schema", "const", "oneOf", "uniqueItems", "additionalProperties"}
        if banned:
            return f'Invalid JSON payload received. Unknown name "{min(banned)}": Cannot find field.'
    return None


def dangling(schema):
    lost = (node["$ref"] for node in _nodes(schema) if "$ref" in node and _target(schema, node["$ref"]) is None)
    return next(
        (f"reference to component '{reference}' which was not found in the schema." for reference in lost), None
    )


def _is(node, kind):
    return kind in (node["type"] if isinstance(node.get("type"), list) else [node.get("type")])


def _nodes(schema, maps=_MAPS):
    if isinstance(schema, list):
        for item in schema:
            yield from _nodes(item, maps)
    elif isinstance(schema, dict):
        yield schema
        children = [child for key in maps for child in schema.get(key, {}).values()]
        yield from _nodes(children + [schema.get(key) for key in _HOLDERS], maps)


def _target(root, reference):
    node = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        node = node.get(step) if isinstance(node, dict) else None
    return node


def _recurs(root, schema, above=()):
    references = {node["$ref"] for node in _nodes(schema, ("properties",)) if "$ref" in node}
    return any(name in above or _recurs(root, _target(root, name), (*above, name)) for name in references)
