"""Matches the parameters of a tracepoint's handler to the fields that the tracepoint has today."""

from __future__ import annotations

CO_VARARGS = 0x04
SAMPLE_PARAMETER = "perf_sample_dict"


class MismatchError(Exception):
    """A handler has a parameter that no field fits."""


def plan(handler: object, common: int, fields: list[str], vary: bool) -> list[int | None]:
    """Gives the position of each of the handler's arguments among those on offer.

    On offer are `common` arguments, then the fields, then the sample's dictionary. A handler that
    has as many parameters as perf would pass gets what perf would pass, unless the fields `vary`
    from one event to the next: then names count, and a field that this event lacks is None.
    """
    offered = common + len(fields)
    code = getattr(handler, "__code__", None)
    if code is None:
        return list(range(offered))
    names = list(code.co_varnames[hasattr(handler, "__self__") : code.co_argcount])
    required = len(names) - len(getattr(handler, "__defaults__", None) or ())
    # Handlers from before call chains have their first field in that argument's place.
    lacks_callchain = len(names) < offered and names[common - 1 : common] == fields[:1] != []
    common_used = common - lacks_callchain
    own = names[common_used:]

    if vary and not code.co_flags & CO_VARARGS:
        spelt = {plain(field): common + at for at, field in reversed(list(enumerate(fields)))}
        spelt.update({field: common + at for at, field in enumerate(fields)})
        named = [spelt.get(name, spelt.get(plain(name))) for name in own]
        if named[-1:] == [None] and names_the_sample(own[-1]):
            named[-1] = offered
        if any(at is not None and at < offered for at in named) or (own and not fields):
            return [*range(common_used), *named]

    if len(names) == offered + 1:
        return list(range(offered + 1))
    fits = required <= offered and (offered <= len(names) or code.co_flags & CO_VARARGS)
    if (fits and own[-1:] != [SAMPLE_PARAMETER]) or common_used > len(names) or not fields:
        return list(range(offered))

    positions = by_name(own, fields)
    while None in positions and common_used + len(positions) > required:
        positions.pop()
    if None in positions:
        raise MismatchError(
            f"{code.co_name} has a parameter {own[positions.index(None)]}, but the event's fields "
            f"are {', '.join(map(ascii, fields))}; name the parameters after the fields"
        )
    return [*range(common_used), *(common + at for at in positions if at is not None)]


def plain(name: str) -> str:
    """A field's name as far as a parameter can spell it."""
    return "".join(letter if letter.isalnum() else "_" for letter in name).strip("_")


def by_name(parameters: list[str], fields: list[str]) -> list[int | None]:
    """The index of each parameter's field, or that after the last for the sample's dictionary."""
    positions = [fields.index(name) if name in fields else None for name in parameters]
    for at, name in enumerate(parameters):
        # Such as `skblen` for `len`, `dev_name` for `name`, or `from_` for `from`.
        free = [index for index in range(len(fields)) if index not in positions]
        alike = [index for index in free if resembles(name, fields[index])]
        if positions[at] is None and len(alike) == 1:
            positions[at] = alike[0]
    if positions[-1:] == [None] and names_the_sample(parameters[-1]):
        positions[-1] = len(fields)
    return positions


def names_the_sample(parameter: str) -> bool:
    return "sample" in parameter or "dict" in parameter


def resembles(parameter: str, field: str) -> bool:
    parameter, field = parameter.strip("_").lower(), field.strip("_").lower()
    return bool(parameter and field) and (parameter.endswith(field) or field.endswith(parameter))
