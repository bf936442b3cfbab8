"""Writes the types of the JSON answers for Python and TypeScript, from those in Rust.

After a change to an answer's type, run `cargo build && python tests/shapes.py`.
`stackloom shapes` gives their JSON Schemas, which schemars derives; this only spells them.
"""

import json
import subprocess
import textwrap

import support

PYTHON_FILE = support.ROOT / "python/stackloom/reports.py"
TYPESCRIPT_FILE = support.ROOT / "crates/answer/viewer/page/answers.d.ts"
NOTICE = "Generated from the Rust types by tests/shapes.py. Do not edit."

PYTHON_HEAD = f'''"""The reports, with the keys of the command's JSON. Times are in nanoseconds.

{NOTICE}
"""

from __future__ import annotations

from typing import Any, Literal

from ._record import Record
'''
PYTHON_TYPES = {"integer": "int", "number": "float", "string": "str", "boolean": "bool"}
# What stands for a key that the JSON leaves out when it is empty.
PYTHON_DEFAULTS = {"array": "[]", "string": '""', "boolean": "False", "integer": "0"}


def choices(schema):
    """The alternatives of a schema, none of which has alternatives itself."""
    if several := schema.get("oneOf") or schema.get("anyOf") or schema.get("allOf"):
        return [choice for one in several for choice in choices(one)]
    if "enum" in schema:
        return [{"const": value} for value in schema["enum"]]
    if isinstance(schema.get("type"), list):
        return [{**schema, "type": one} for one in schema["type"]]
    return [schema]


def referred(schema):
    return schema.get("$ref", "").rpartition("/")[2]


def python_type(schema, definitions):
    def spell(choice):
        if name := referred(choice):
            target = definitions[name]
            return name if "properties" in target else python_type(target, definitions)
        if choice["type"] == "array":
            items = {"anyOf": choice["prefixItems"]} if "prefixItems" in choice else choice["items"]
            return f"list[{python_type(items, definitions)}]"
        return {**PYTHON_TYPES, "null": "None", "object": "dict[str, Any]"}[choice["type"]]

    constants = [json.dumps(choice["const"]) for choice in choices(schema) if "const" in choice]
    literal = [f"Literal[{', '.join(constants)}]"] if constants else []
    others = [spell(choice) for choice in choices(schema) if "const" not in choice]
    return " | ".join(dict.fromkeys(literal + others))


def python_source(definitions):
    lines = [PYTHON_HEAD]
    for name, schema in sorted(definitions.items()):
        if "properties" not in schema:
            continue
        lines.append(f"class {name}(Record):")
        for key, field in schema["properties"].items():
            spelt = python_type(field, definitions)
            if key not in schema.get("required", ()):
                default = PYTHON_DEFAULTS.get(str(field.get("type")), "None")
                is_nullable = default == "None" and not spelt.endswith("None")
                spelt += f"{' | None' if is_nullable else ''} = {default}"
            lines += [f"    # {line}" for line in textwrap.wrap(field.get("description", ""), 94)]
            lines.append(f"    {key}: {spelt}")
    command = [support.tool("ruff"), "format", "--stdin-filename", PYTHON_FILE]
    return subprocess.check_output(command, input="\n".join(lines), text=True, cwd=support.ROOT)


def typescript_type(schema):
    def spell(choice):
        if "const" in choice:
            return json.dumps(choice["const"])
        if name := referred(choice):
            return name
        if choice["type"] == "array" and "prefixItems" in choice:
            return f"[{', '.join(map(typescript_type, choice['prefixItems']))}]"
        if choice["type"] == "array":
            return f"Array<{typescript_type(choice['items'])}>"
        if choice["type"] == "object":
            fields = choice.get("properties", {}).items()
            return f"{{ {'; '.join(typescript_field(choice, *field) for field in fields)} }}"
        return choice["type"].replace("integer", "number")

    return " | ".join(map(spell, choices(schema)))


def typescript_field(schema, key, field):
    return f"{key}{'' if key in schema.get('required', ()) else '?'}: {typescript_type(field)}"


def typescript_source(definitions):
    lines = [f"// {NOTICE}", "// Times are nanoseconds from the trace's start."]
    for name, schema in sorted(definitions.items()):
        if "properties" not in schema:
            lines += ["", f"type {name} = {typescript_type(schema)};"]
            continue
        lines += ["", f"interface {name} {{"]
        for key, field in schema["properties"].items():
            if "description" in field:
                lines.append(f"  /** {' '.join(field['description'].split())} */")
            lines.append(f"  {typescript_field(schema, key, field)};")
        lines.append("}")
    return "\n".join(lines) + "\n"


def sources():
    shapes = json.loads(support.run("shapes").stdout)
    return {
        PYTHON_FILE: python_source(shapes["reports"]),
        TYPESCRIPT_FILE: typescript_source(shapes["viewer"]),
    }


if __name__ == "__main__":
    for path, source in sources().items():
        path.write_text(source)
