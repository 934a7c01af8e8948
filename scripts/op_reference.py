"""Writes docs/reference.md from the ops' specs and docstrings.

Run `python -m scripts.op_reference` in the root, which reads the checkout and not a wheel.
"""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jaxops
from jaxops.core.expression import Expression
from jaxops.core.op import OPS
from jaxops.core.spec import Attribute, Constraint, Spec, Tensor
from scripts.markdown import code, paragraph, signature, table

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_INTRODUCTION = """\
<!-- Written by `python -m scripts.op_reference`. Edit specs/ or a docstring, and run it again. -->

# Op reference

[ops.md](ops.md) has the rules that all ops share. In shapes, `...` is any number of dims, and a
name is one size throughout a call. In conditions, an input's name is true when it is given. An
input in italics is not an argument itself: the function makes it from one. float64 runs on the
portable path alone. `has_wgmma` is true on an H100 or H200, with a build for it."""

_INTERNAL = """\
The models run these too, so their names show in profiles. They may change in any release.
`jaxops.describe()` says where each will run."""


def render() -> str:
    exported = (getattr(jaxops, name) for name in jaxops.__all__)
    ops = [function for function in exported if hasattr(function, "spec")]
    overview = table(
        ["Op", "Computes", "Stands in for"],
        ([f"[`{op.spec.name}`](#{op.spec.name})", op.spec.summary, _origin(op.spec)] for op in ops),
    )
    blocks = [_INTRODUCTION, overview, *(block for op in ops for block in _section(op))]
    blocks += ["## Internal ops", _INTERNAL, _internal_ops()]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _internal_ops() -> str:
    specs = sorted((op.spec for op in OPS.values() if op.is_internal), key=lambda spec: spec.name)
    return table(
        ["Op", "Computes", "The kernel needs"],
        ([f"`{s.name}`", s.summary, code(c.that for c in s.kernel_limits)] for s in specs),
    )


def _section(op: Any) -> Iterator[str]:
    spec, parameters = op.spec, inspect.signature(op).parameters
    description, _, rest = inspect.cleandoc(op.__doc__).partition("\n\nArgs:")
    yield f"## {spec.name}"
    yield signature(op.__name__, op)
    yield description
    yield table(
        ["Input", "Shape", "Dtype", "Meaning"],
        (
            [f"`{name}`" if name in parameters else f"*{name}*", *_tensor(tensor)]
            for name, tensor in spec.inputs.items()
        ),
    )
    yield table(
        ["Attribute", "Type", "Default", "Meaning"],
        ([f"`{name}`", *_attribute(attribute)] for name, attribute in spec.attributes.items()),
    )
    yield table(
        ["Output", "Shape", "Dtype", "Meaning"],
        ([f"`{name}`", *_tensor(tensor)] for name, tensor in spec.outputs.items()),
    )
    yield paragraph(f"Returns: {rest.partition('Returns:')[2]}")
    yield table(["Where", "Is"], _definitions(spec))
    yield _conditions("A call needs", "Or the error says", spec.constraints)
    yield _conditions("The kernel needs", "Or the warning says", spec.kernel_limits)
    if spec.backward:
        limits = spec.backward.kernel_limits
        yield _conditions("The backward kernel also needs", "Or the warning says", limits)
    yield _facts(spec)


def _tensor(tensor: Tensor) -> list[str]:
    shape = f"`[{', '.join(map(str, tensor.shape))}]`"
    notes = [
        "Optional." if tensor.optional else "",
        f"If `{tensor.when}`." if tensor.when.names else "",
        tensor.doc,
        f"As a number, {tensor.range}." if tensor.range else "",
    ]
    return [
        f"`{tensor.repeated}` parts of {shape}" if tensor.repeated else shape,
        code(tensor.dtypes),
        " ".join(filter(None, notes)),
    ]


def _attribute(attribute: Attribute) -> list[str]:
    kind = attribute.type + " or a pair" * attribute.pair
    kind = ", ".join(filter(None, [kind, str(attribute.range)]))
    return [kind, "required" if attribute.required else f"`{attribute.default}`", attribute.doc]


def _definitions(spec: Spec) -> Iterator[list[str]]:
    """The type variables, and those derived names that the tables use."""
    for name, dtypes in spec.types.items():
        yield [f"`{name}`", f"one of {code(dtypes)}"]
    tensors = [*spec.inputs.values(), *spec.outputs.values()]
    shown = [term for tensor in tensors for term in (*tensor.shape, *tensor.dtypes, tensor.when)]
    shown += [constraint.that for constraint in (*spec.constraints, *spec.kernel_limits)]
    used = set(_names(shown, spec))
    yield from ([f"`{name}`", f"`{value}`"] for name, value in spec.derived.items() if name in used)


def _names(expressions: Iterable[Expression], spec: Spec) -> Iterator[str]:
    for name in (name for expression in expressions for name in expression.names):
        yield name
        if name in spec.derived:
            yield from _names([spec.derived[name]], spec)


def _conditions(needs: str, otherwise: str, constraints: Iterable[Constraint]) -> str:
    rows = ([f"`{c.that}`", re.sub(r"\{(\w+)\}", r"`\1`", c.otherwise)] for c in constraints)
    return table([needs, otherwise], rows)


def _facts(spec: Spec) -> str:
    gradients = code(spec.backward.gradients) if spec.backward else "none"
    tolerances = ", ".join(f"{value:g} in {dtype}" for dtype, value in spec.tolerances.items())
    source = "from a kernel" if spec.has_kernel else "(the op has no kernel)"
    return (
        f"- Batch dims, which may be sharded: {code(spec.batch)}\n"
        f"- Gradients {source}: {gradients}\n"
        f"- Tolerance of the reference cases: {tolerances}"
    )


def _origin(spec: Spec) -> str:
    if not (origin := spec.answers_to):
        return ""
    versions = ", ".join(map(str, origin.get("versions", ())))
    return f"{origin['library']} `{origin['name']}` {versions}".rstrip()


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
