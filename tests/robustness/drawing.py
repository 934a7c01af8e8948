"""Makes an op's arguments out of its spec and a series of choices.

`choose(name, options)` picks one of the options, of which the first is the plainest. Hypothesis, a
random generator and a spec's reference case can each make the choices.
"""

import itertools
import math
import random

import jax.numpy as jnp
import numpy as np
from op_arguments import FLOATS
from trials import Trial

from jaxops.core import backend
from jaxops.core.expression import Expression
from jaxops.core.spec import ANY_DIMS

E4M3 = "float8_e4m3fn"
# Either side of the kernels' vectors, warps, tiles and blocks, and the widths of real models.
_SIZES = sorted(
    {*range(1, 10), 24, 40, 96, 200, 384, 768, 1000}
    | {2**power + step for power in range(4, 14) for step in (-1, 0, 1)}
)
# What keeps the oracles quick: the elements of a tensor, and of the product of any two.
_MOST_ELEMENTS, _MOST_WORK = 2**17, 2**25
_SMALL = 5
# Many workers share one GPU.
_MOST_SCRATCH = 2**27
_MOST_PARTS = 2**8
# The portable path takes seconds to compile for a longer list.
_LONGEST_PORTABLE_LIST = 9


class DeadEnd(Exception):
    """Earlier choices left no option."""


class _Scope(dict):
    """What has been chosen so far. Reading anything else is a KeyError."""

    def __init__(self, spec):
        super().__init__(
            {name: name for name in (*FLOATS, E4M3, "float64", "int8", "int32", "uint32")}
        )
        self.update(bool="bool", has_wgmma=backend.has_wgmma())
        self._derived = spec.derived

    def __missing__(self, name):
        return self._derived[name](self)

    def breaks(self, constraint):
        try:
            return not constraint.that(self)
        except KeyError:
            return False


class _Drawing:
    def __init__(self, spec, choose, rules, for_kernels):
        self.spec, self.choose, self.rules, self.for_kernels = spec, choose, rules, for_kernels
        self.scope = _Scope(spec)

    def settle(self, name, options):
        """Chooses among the options that break no rule, so that few draws are wasted."""

        def is_lawful(option):
            self.scope[name] = option
            return not any(map(self.scope.breaks, self.rules))

        lawful = {option for option in dict.fromkeys(options) if is_lawful(option)}
        if not lawful:
            raise DeadEnd(name)
        self.scope[name] = self.choose(name, [option for option in options if option in lawful])
        return self.scope[name]

    def settle_dims(self, inputs, empty):
        used = {name for t in inputs for dim in _dims(t) for name in _names(dim)}
        # An attribute may be a size of the outputs alone.
        used |= {dim.text for t in self.spec.outputs.values() for dim in t.shape} & {
            *self._attributes
        }
        names = sorted(used - self.spec.derived.keys())
        rooms = _rooms(inputs, self.spec.outputs.values(), names)
        # Each dim leaves this much to each later one, or most of those would be 1.
        reserve = self.choose("reserve", [4, 4, 8, 1])
        sizes = _Scope(self.spec)
        sizes.update(dict.fromkeys(names, reserve))
        small = self.choose("small dims", [self.spec.batch] * 3 + [()])

        def extent(dim):
            return sizes[ANY_DIMS] if dim.text == ANY_DIMS else max(1, dim(sizes))

        def fitting(name):
            most = min(
                room // math.prod(map(extent, dims))
                for dims, room in rooms.items()
                if any(name in _names(dim) for dim in dims)
            )
            most = min(most, _SMALL) if name in small else most
            options = [size for size in _SIZES if size <= max(most, 1)]
            return options + [size for size in options if size > 30]

        emptied = empty and self.choose("emptied", [n for n in names if n not in self._attributes])
        turns = {name: self.choose(f"turn of {name}", range(8)) for name in names}
        limited = {name for limit in self.spec.kernel_limits for name in limit.that.names}
        for name in sorted(names, key=lambda n: (n not in limited, n not in small, turns[n])):
            sizes[name] = 1
            if name == ANY_DIMS:
                batch = [0] if name == emptied else []
                for axis in range(self.choose("batch dims", [1, 1, 2, 2, 3, 0])):
                    batch.append(self.choose(f"batch dim {axis}", fitting(name)))
                    sizes[name] *= batch[-1]
                self.scope[name] = tuple(batch)
            else:
                options = [0] if name == emptied else fitting(name)
                if name in self._attributes:
                    options = [size for size in options if size in self._attributes[name].range]
                sizes[name] = self.settle(name, options) or 1

    def settle_attribute(self, name, gradients):
        attribute = self._attributes[name]
        bounds, default = attribute.range, attribute.default
        match attribute.type:
            case "flag":
                return self.settle(name, [default, not default])
            case "dtype":
                return self.settle(name, [default] * 3 + list(FLOATS))
            case "int":
                edges = [bounds.min, bounds.max]
                others = [n for n in (*_SIZES[1:], *edges) if n is not None and n in bounds]
            case "float":
                # Larger ones would magnify rounding, and so would a tiny eps in a gradient.
                others = [0.07, 1 / 64, 0.04, *([0.5] if bounds.below else [])]
                if gradients and default:
                    return self.settle(name, others)
                others += [0.0] * (0 in bounds)
        usual = [] if attribute.required else [default] * 3 * len(others)
        return self.settle(name, usual + others)

    def settle_dtypes(self, name):
        tensor = self.spec.inputs[name]
        dtypes = [dtype(self.scope) for dtype in tensor.dtypes if dtype.text != "float64"]
        options = [(dtype,) for dtype in dtypes[:1] + dtypes]
        if tensor.repeated:
            count = self.scope[tensor.repeated]
            may_list = count and (self.for_kernels or count <= _LONGEST_PORTABLE_LIST)
            if may_list and not self.choose("stacked", [False, True]):
                pairs = itertools.product(dtypes, repeat=2)
                return list(self.settle(name, [(pair * count)[:count] for pair in pairs]))
        return self.settle(name, options)[0]

    def check_scratch(self, kernel):
        scope = self.scope
        scope["rows"] = math.prod(scope.get(ANY_DIMS, [scope.get(self.spec.batch[0])]))
        scope.update({dim.text: 2**20 for t in kernel.constants.values() for dim in t.shape})
        # Each chunk of the keys, in each batch entry, has its own.
        copies = scope["key_splits"] * scope["rows"] if scope.get("key_splits") else 1
        elements = sum(math.prod(shape_of(t, scope)) for t in kernel.scratch.values())
        if copies * elements > _MOST_SCRATCH:
            raise DeadEnd("scratch")

    def values(self, name, rng):
        tensor, dtypes = self.spec.inputs[name], self.settle_dtypes(name)
        if tensor.range is not None:
            return self._scalar(name, dtypes, rng)
        shape = shape_of(tensor, self.scope)
        if isinstance(dtypes, list):
            return [self._array(name, shape, dtype, rng) for dtype in dtypes]
        stacked = (self.scope[tensor.repeated],) if tensor.repeated else ()
        return self._array(name, (*stacked, *shape), dtypes, rng)

    def _scalar(self, name, dtype, rng):
        bounds = self.spec.inputs[name].range
        if dtype == "int32":
            value = self.choose(f"{name} value", [3, 0, -1, 64, -200, 1000, bounds.min, bounds.max])
        else:
            stated = (case.get("arguments", {}) for case in self.spec.cases)
            value = next((c[name] for c in stated if name in c), 1) * rng.uniform(0.5, 2)
        return np.array(value, dtype) if self.choose(f"{name} is traced", [True, False]) else value

    def _array(self, name, shape, dtype, rng):
        if dtype in (*FLOATS, E4M3):
            # Exact in 16 bits, as are their sums in float32.
            values = np.clip(np.rint(rng.standard_normal(shape) * 64), -255, 255) / 64
        elif dtype == "int8":
            values = rng.integers(-128, 128, shape)
        elif name == "key_tiles":
            # Only the whole row suits any masks. These reach to its ends, or past them.
            values = rng.integers(0, 3, shape) * [-1, 1] + [0, shape[1] - 1]
        else:
            values = self._ids(name, shape, rng)
        return np.asarray(values).astype(jnp.dtype(dtype))

    def _ids(self, name, shape, rng):
        """Integers that serve as masks, and as ids inside every table, some, or not quite."""
        given = [t for key, t in self.spec.inputs.items() if self.scope[key]]
        tables = [t for t in given if self.spec.is_weight(t) and len(t.shape) == 2]
        rows = [max(1, shape_of(table, self.scope)[0]) for table in tables] or [3]
        ranges = [(0, min(rows))] * 4 + [(0, 2), (0, max(rows)), (-1, min(rows) + 1)]
        if not all(math.prod(shape_of(table, self.scope)) for table in tables):
            ranges = ranges[:1]  # the oracles know a bad id by its row's NaNs
        ids = rng.integers(*self.choose(f"{name} values", ranges), shape)
        return np.sort(ids) if self.choose(f"{name} is in runs", [False, True]) else ids

    @property
    def _attributes(self):
        return self.spec.attributes


def draw(spec, choose, *, for_kernels=True, gradients=False, empty=False, lawful=True):
    """A trial that obeys the spec's shapes, dtypes and ranges, and if `lawful` its constraints."""
    rules = spec.constraints * lawful + spec.kernel_limits * for_kernels
    if for_kernels and gradients and spec.backward:
        rules += spec.backward.kernel_limits
    drawing = _Drawing(spec, choose, rules, for_kernels)
    for name, tensor in spec.inputs.items():
        drawing.settle(name, [("given",), ()] if tensor.optional else [("given",)])
    given = [name for name in spec.inputs if drawing.scope[name]]
    for name, dtypes in spec.types.items():
        drawing.settle(name, [dtype for dtype in dtypes if dtype != "float64"])
    drawing.settle_dims([spec.inputs[name] for name in given], empty)
    attributes = {
        name: drawing.scope[name]
        if name in drawing.scope
        else drawing.settle_attribute(name, gradients)
        for name in spec.attributes
    }
    if for_kernels and lawful:
        drawing.check_scratch((gradients and spec.backward) or spec.forward)
    rng = np.random.default_rng(choose("seed", range(2**16)))
    inputs = {name: drawing.values(name, rng) for name in given}
    outputs = {
        name: (shape_of(tensor, drawing.scope), tensor.dtypes[0](drawing.scope))
        for name, tensor in spec.outputs.items()
        if not any(map(drawing.scope.breaks, spec.constraints)) and tensor.when(drawing.scope)
    }
    broken = next(filter(drawing.scope.breaks, spec.constraints), None)
    return Trial(spec, inputs, attributes, outputs, gradients, broken)


def seeded(spec, seed):
    """A trial of random sizes, with gradients."""
    generator = random.Random(seed)
    while True:
        try:
            return draw(spec, lambda _, options: generator.choice(options), gradients=True)
        except DeadEnd:
            continue


def cases_of(spec):
    """The spec's reference cases. One that has none gets one, with all its dims alike."""
    names = {name for t in spec.inputs.values() for dim in t.shape for name in _names(dim)}
    scope = _Scope(spec)
    scope.update(dict.fromkeys(names, 64))
    size = 384 if not spec.cases and any(map(scope.breaks, spec.kernel_limits)) else 64
    return spec.cases or [{"dims": dict.fromkeys(names, size) | {ANY_DIMS: [4, 6]}}]


def reference(spec, index=0, *, varied=None, seed=0):
    """One of a spec's `cases` with gradients, and every optional input that it has the dims for.

    The attribute `varied` gets another value than its default.
    """
    case = cases_of(spec)[index]
    batch = case["dims"].get(ANY_DIMS, ())
    stated = {"batch dims": len(batch), "stacked": case.get("stacked", False), "seed": seed}
    stated |= {f"batch dim {axis}": size for axis, size in enumerate(batch)}
    stated |= case["dims"] | case.get("types", {})
    stated |= {k: v for k, v in case.get("arguments", {}).items() if k in spec.attributes}

    def choose(name, options):
        if name == varied:
            return next((option for option in options if option != options[0]), options[0])
        if name in spec.inputs and spec.inputs[name].optional and () in options:
            dims = {name for dim in spec.inputs[name].shape for name in _names(dim)}
            is_cross_attention = stated.get("K", stated.get("Q")) != stated.get("Q")
            fits = dims <= stated.keys() and not (name == "key_tiles" and is_cross_attention)
            return options[0] if fits else ()
        return stated.get(name, options[0])

    return draw(spec, choose, gradients=True)


def shape_of(tensor, scope):
    sizes = (scope[ANY_DIMS] if dim.text == ANY_DIMS else [dim(scope)] for dim in tensor.shape)
    return tuple(itertools.chain(*sizes))


def _names(dim):
    return [ANY_DIMS] if dim.text == ANY_DIMS else dim.names


def _dims(tensor):
    return frozenset([*tensor.shape, *([Expression(tensor.repeated)] if tensor.repeated else [])])


def _rooms(inputs, outputs, names):
    """The most that the sizes of each set of dims may multiply to."""
    rooms = {_dims(a) | _dims(b): _MOST_WORK for a, b in itertools.combinations(inputs, 2)}
    for tensor in (*inputs, *outputs):
        rooms[frozenset(d for d in _dims(tensor) if set(_names(d)) <= set(names))] = _MOST_ELEMENTS
    return rooms | {frozenset([Expression(t.repeated)]): _MOST_PARTS for t in inputs if t.repeated}
