"""The factory: a spec and a definition in plain JAX make an op."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxops.core import arguments, autodiff, backend
from jaxops.core.alignment import bind_aligned
from jaxops.core.batching import batch
from jaxops.core.call import Call, Implementation, Options, Slot, flatten, nest
from jaxops.core.frame import Frame
from jaxops.core.kernel import Constants, automatic_devices, kernel_function
from jaxops.core.portable import Definition, Gradients, Portable, Rule, evaluate
from jaxops.core.scope import Argument, Scope
from jaxops.core.spec import Kernel, Spec

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result", covariant=True)

OPS: dict[str, "Op"] = {}


class PublicOp(Protocol[_Parameters, _Result]):
    spec: Spec
    primitive: Primitive

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result: ...


class Op:
    """The primitives of `specs/{name}.yaml`. Call it with inputs and attributes by name."""

    def __init__(
        self,
        name: str,
        definition: Definition,
        *,
        gradients: Gradients | None = None,
        constants: Constants | None = None,
    ):
        self.spec = Spec.load(name)
        self.targets: list[str] = []
        # Only the models call an internal op, and a release promises nothing about it.
        self.is_internal = True
        self._constants = constants
        portable = Portable(definition, gradients)

        self.primitive = _primitive(f"jaxops_{name}", portable.forward)
        self._attach_kernel(self.primitive, portable.forward, f"{name}_forward", self.spec.forward)
        tangent = _primitive(f"jaxops_{name}_tangent", portable.tangent)
        ad.primitive_jvps[self.primitive] = partial(autodiff.forward_jvp, self.primitive, tangent)
        if self.spec.backward:
            backward = _primitive(f"jaxops_{name}_backward", portable.backward)
            self._attach_kernel(backward, portable.backward, f"{name}_backward", self.spec.backward)
            ad.primitive_transposes[tangent] = partial(autodiff.tangent_transpose, backward)
            self._backward = backward

        # Jitted, so that an eager call is one dispatch and a model's layers are traced once.
        def traced(call: Call, *operands: jax.Array) -> dict[str, jax.Array]:
            return self._bind(call, operands)

        traced.__name__ = traced.__qualname__ = name
        self._jitted = jax.jit(traced, static_argnums=0)
        OPS[name] = self

    def __call__(self, *, implementation: Implementation, **given: Any) -> dict[str, jax.Array]:
        return self.apply(*self.read(implementation=implementation, **given))

    def read(
        self, *, implementation: Implementation, **given: Any
    ) -> tuple[Options, dict[str, Any]]:
        """Checks each argument by itself, and parts the options from the inputs that were given."""
        arguments.check_implementation(f"{self.spec.name}: implementation", implementation)
        if unknown := given.keys() - {*self.spec.inputs, *self.spec.attributes}:
            raise TypeError(f"{self.spec.name} takes no {' and no '.join(sorted(unknown))}.")
        attributes = tuple(arguments.read_attributes(self.spec, given).items())
        return Options(attributes, implementation), arguments.read_inputs(self.spec, given)

    def apply(self, options: Options, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        operands = self._operands(inputs)
        return self._jitted(Call(self.spec, tuple(operands), (), options), *operands.values())

    def gradients(
        self,
        options: Options,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, jax.Array],
        cotangents: Mapping[str, jax.Array],
    ) -> dict[str, Any]:
        """Runs the backward kernel alone, which trusts `outputs`. Gives gradients by input."""
        kernel = self.spec.backward
        assert kernel is not None
        operands = {
            slot: arguments.narrow(self.spec.inputs[slot.tensor], x)
            for slot, x in self._operands(inputs).items()
        }
        wrt = [slot for slot in operands if slot.tensor in kernel.gradients]
        operands |= {Slot(name): outputs[name] for name in kernel.saves}
        operands |= {Slot(name).d: x for name, x in cotangents.items()}
        call = Call(self.spec, tuple(operands), tuple(slot.d for slot in wrt), options)
        return nest(wrt, bind_aligned(self._backward, call, list(operands.values())))

    def public(self, function: Callable[_Parameters, _Result]) -> PublicOp[_Parameters, _Result]:
        """Decorates the function that users call."""
        self.is_internal = False
        vars(function).update(spec=self.spec, primitive=self.primitive)
        return cast(PublicOp[_Parameters, _Result], function)

    def scope(self, options: Options, operands: Mapping[Slot, Any]) -> Scope:
        """Checks the operands against the spec, and gives the sizes and dtypes that it names."""
        types = (Argument(s.tensor, s.part, x.shape, x.dtype.name) for s, x in operands.items())
        return Scope(self.spec, types, options.attributes)

    def _operands(self, inputs: Mapping[str, Any]) -> dict[Slot, Any]:
        return flatten({name: inputs[name] for name in self.spec.inputs if name in inputs})

    def _bind(self, call: Call, given: tuple[jax.Array, ...]) -> dict[str, jax.Array]:
        inputs = {
            slot: arguments.narrow(call.tensor(slot), x)
            for slot, x in zip(call.operands, given, strict=True)
        }
        scope = self.scope(call.options, inputs)
        names = [name for name, output in self.spec.outputs.items() if output.when(scope)]
        call = dataclasses.replace(call, results=tuple(map(Slot, names)))
        if call.options.implementation == "cuda" and self.spec.has_kernel:
            frame = Frame(call, [jax.typeof(x) for x in inputs.values()])
            if error := backend.obstacle(frame):
                raise backend.refusal(self.spec.name, error)
        results = bind_aligned(self.primitive, call, list(inputs.values()))
        return dict(zip(names, results, strict=True))

    def _attach_kernel(
        self, primitive: Primitive, rule: Rule, handler: str, kernel: Kernel
    ) -> None:
        lower_portable = mlir.lower_fun(partial(evaluate, rule))

        def lower_elsewhere(ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
            if call.options.implementation == "cuda":
                platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
                raise RuntimeError(
                    f'{self.spec.name}: implementation="cuda" needs an NVIDIA GPU, but this is '
                    f"being compiled for {platforms}. Pass implementation=None to take the "
                    "portable path there."
                )
            return lower_portable(ctx, *values, call=call)

        def lower_for_cuda(ctx: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
            frame = Frame(call, cast(Any, ctx.avals_in))
            implementation = call.options.implementation
            # With an empty operand there is nothing to launch: results are empty or constant.
            if implementation == "xla" or any(0 in t.shape for t in frame.types.values()):
                return lower_portable(ctx, *values, call=call)
            devices = automatic_devices(ctx)
            if error := backend.obstacle(frame, devices):
                if implementation == "cuda":
                    raise backend.refusal(self.spec.name, error)
                backend.warn_once(self.spec.name, str(error))
                return lower_portable(ctx, *values, call=call)
            run = kernel_function(target, kernel, self._constants, frame, devices)
            return mlir.lower_fun(run)(ctx, *values)

        mlir.register_lowering(primitive, lower_elsewhere)
        if self.spec.has_kernel:
            target = backend.register(handler)
            self.targets.append(target)
            mlir.register_lowering(primitive, lower_for_cuda, platform="cuda")
        else:
            mlir.register_lowering(primitive, lower_portable, platform="cuda")


def _primitive(name: str, rule: Rule) -> Primitive:
    """A primitive with every rule in place, on the portable path."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *types, call: Frame(call, types).result_types)
    portable = partial(evaluate, rule)
    batching.primitive_batchers[primitive] = partial(batch, primitive)
    ad.primitive_jvps[primitive] = partial(autodiff.portable_jvp, primitive, portable)
    mlir.register_lowering(primitive, mlir.lower_fun(portable))
    return primitive
