"""Puts fields into Arrow's columns with their exact values, or refuses."""

import contextlib
import importlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def arrow(module: str = "pyarrow") -> Any:
    """Only Parquet needs it, so it is imported when that is met."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Parquet needs pyarrow. Install it with: pip install 'jaxops[cli]'", name=error.name
        ) from error


@contextlib.contextmanager
def fitting_parquet(place: str) -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, ArithmeticError, RecursionError, ValueError) as error:
        raise ValueError(
            f"From {place} on, a field has values that do not fit one column of Parquet ({error}). "
            "Write .jsonl instead."
        ) from error


def schema_of(records: Sequence[dict[str, Any]]) -> Any:
    """For JSON's values. Arrow's own inference would turn `[0.5, true]` into numbers."""
    return arrow().schema(_fields_of(records))


def _fields_of(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: _type_of(name, [record.get(name) for record in records]) for name in names}


def _type_of(name: str, values: Sequence[Any]) -> Any:
    pa, kinds = arrow(), set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.null()
    if kinds == {dict}:
        return pa.struct(_fields_of(list(filter(None, values))))
    if kinds == {list}:
        return pa.list_(_type_of(name, list(itertools.chain.from_iterable(filter(None, values)))))
    if kinds == {int}:
        return pa.uint64() if max(filter(None, values), default=0) >= 2**63 else pa.int64()
    if kinds <= {int, float}:
        return pa.float64()
    if kinds == {str}:
        "".join(filter(None, values)).encode()  # So that a lone surrogate is found before any work.
        return pa.string()
    if kinds == {bool}:
        return pa.bool_()
    raise ValueError(f'"{name}" has {" and ".join(sorted(kind.__name__ for kind in kinds))}')


def unify(schema: Any, other: Any) -> Any:
    """Has the fields of both, in types that are wide enough for either."""
    if schema is None or schema == other:
        return other if schema is None else schema
    pa, fields = arrow(), []
    joined = pa.unify_schemas([schema, other], promote_options="permissive")
    for field in joined:
        kinds = [x.field(field.name).type for x in (schema, other) if field.name in x.names]
        if not all(_holds(field.type, kind) for kind in kinds):
            raise ValueError(f'"{field.name}" has {kinds[0]} and {kinds[1]}')
        if pa.uint64() in kinds and field.type == pa.int64():  # Hashes, some of which are small.
            field = field.with_type(pa.uint64())
        fields.append(field if kinds[1:] else field.with_nullable(True))
    return pa.schema(fields, joined.metadata)


def _holds(wide: Any, kind: Any) -> bool:
    """Arrow's casts refuse to change a value, except a decimal to a float and a text to bytes."""
    types = arrow().types
    if types.is_decimal(kind):
        return types.is_decimal(wide)
    if kind in ("string", "large_string"):
        return wide in ("string", "large_string")
    inner = [kind.field(index) for index in range(kind.num_fields)]
    return all(
        _holds(wide.field(x.name if types.is_struct(kind) else 0).type, x.type) for x in inner
    )


def table_of(records: list[dict[str, Any]] | Mapping[str, Any], schema: Any) -> Any:
    """From records, or from columns. A value that its type would change is an error."""
    pa = arrow()
    if isinstance(records, list):
        return pa.Table.from_pylist(records, schema)
    missing = pa.nulls(len(next(iter(records.values()))))
    return pa.table([records.get(name, missing) for name in schema.names], schema=schema)
