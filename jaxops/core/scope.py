"""Matches an op's inputs against its spec. All shape and dtype errors come from here."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxops.core.expression import Expression
from jaxops.core.spec import ANY_DIMS, FLOAT_DTYPES, Constraint, Spec, Tensor

_DTYPE_NAMES = (*FLOAT_DTYPES, "float8_e4m3fn", "int8", "int32", "uint8", "uint32", "bool")


class Argument(NamedTuple):
    """The type of one input, or of one part of a repeated input."""

    name: str
    part: int | None
    shape: tuple[Any, ...]
    dtype: str

    @property
    def label(self) -> str:
        return self.name if self.part is None else f"{self.name}[{self.part}]"


def dims_of(tensor: Tensor, part: int | None) -> tuple[Expression, ...]:
    """The dims of a whole tensor or of one part. Stacked parts have one more."""
    if tensor.repeated and part is None:
        return (Expression(tensor.repeated), *tensor.shape)
    return tensor.shape


class Scope(dict[str, Any]):
    """The value of every name that a spec's expressions can read, for one call.

    A dim is its size, `...` a tuple of sizes, and a dtype its name. An input's own name gives the
    dtypes of its parts, so it is false when the input is absent.
    """

    def __init__(self, spec: Spec, arguments: Iterable[Argument], attributes: Mapping[str, Any]):
        super().__init__({name: name for name in _DTYPE_NAMES})
        self._spec = spec
        self._origins: dict[str, str] = {}
        self.update(attributes)
        arguments = list(arguments)
        for name, tensor in spec.inputs.items():
            parts = [argument for argument in arguments if argument.name == name]
            self[name] = tuple(part.dtype for part in parts)
            if tensor.repeated and parts and parts[0].part is not None:
                self._match_part_count(name, tensor.repeated, len(parts))
            for part in parts:
                self._match_dtype(part, tensor)
                self._match_shape(part, tensor)
        if broken := self.first_broken(spec.constraints):
            raise type(broken)(f"{spec.name}: {broken}")

    def __missing__(self, name: str) -> Any:
        return self._spec.derived[name](self)

    def shape(self, dims: Iterable[Expression]) -> tuple[Any, ...]:
        return tuple(size for dim in dims for size in self._sizes(dim))

    def first_broken(self, constraints: Iterable[Constraint]) -> Exception | None:
        for constraint in constraints:
            if not constraint.that(self):
                error = TypeError if constraint.about == "dtypes" else ValueError
                return error(constraint.otherwise.format_map(self))
        return None

    def _sizes(self, dim: Expression) -> tuple[Any, ...]:
        return self[ANY_DIMS] if dim.text == ANY_DIMS else (dim(self),)

    def _bind(self, name: str, value: Any, origin: str) -> None:
        if self.get(name) is None and name not in self._spec.derived:
            self[name], self._origins[name] = value, origin

    def _match_part_count(self, name: str, dim: str, count: int) -> None:
        self._bind(dim, count, name)
        if self[dim] != count:
            raise ValueError(
                f"{self._spec.name}: {name} must have {self[dim]} parts, but got {count}."
                + self._explain([dim], name)
            )

    def _match_dtype(self, argument: Argument, tensor: Tensor) -> None:
        names = [dtype.text for dtype in tensor.dtypes]
        accepted: list[str] = []
        for name in names:
            if name in self._spec.types and name not in self:
                accepted += self._spec.types[name]
                if argument.dtype in self._spec.types[name]:
                    self._bind(name, argument.dtype, argument.label)
            else:
                accepted.append(self[name])
        if argument.dtype not in accepted:
            raise TypeError(
                f"{self._spec.name}: {argument.label} must have dtype "
                f"{' or '.join(dict.fromkeys(accepted))}, but got {argument.dtype}."
                + self._explain(names, argument.label, tensor.fix)
            )

    def _match_shape(self, argument: Argument, tensor: Tensor) -> None:
        dims = dims_of(tensor, argument.part)
        texts = [dim.text for dim in dims]
        wanted = f"{self._spec.name}: {argument.label} must have shape [{', '.join(texts)}]"
        sizes: list[Any] = list(argument.shape)
        if ANY_DIMS in texts and len(sizes) >= len(dims) - 1:
            start = texts.index(ANY_DIMS)
            stop = start + len(sizes) - len(dims) + 1
            sizes[start:stop] = [argument.shape[start:stop]]
        if len(sizes) != len(dims):
            raise ValueError(f"{wanted}, but got {argument.shape}. {tensor.fix}".rstrip())
        for text, size in zip(texts, sizes, strict=True):
            if text == ANY_DIMS or text.isidentifier():
                self._bind(text, size, argument.label)
        if self.shape(dims) != argument.shape:
            names = [
                name
                for dim, size in zip(dims, sizes, strict=True)
                if self._sizes(dim) != (size if dim.text == ANY_DIMS else (size,))
                for name in ([ANY_DIMS] if dim.text == ANY_DIMS else dim.names)
            ]
            raise ValueError(
                f"{wanted} = {self.shape(dims)}, but got {argument.shape}."
                + self._explain(names, argument.label, tensor.fix)
            )

    def _explain(self, names: Iterable[str], subject: str, fix: str = "") -> str:
        """Says where the expectation about `subject` came from."""
        sentences = []
        for name in names:
            if self._origins.get(name, subject) != subject:
                sentences.append(f"It must match {self._origins[name]} in {name} = {self[name]}.")
            elif name in self._spec.attributes and name not in self._origins:
                sentences.append(f"The call has {name} = {self[name]}.")
        return "".join(f" {sentence}" for sentence in [*sentences, fix] if sentence)
