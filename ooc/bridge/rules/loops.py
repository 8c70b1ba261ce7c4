"""Rules for loops and branches.

Each body is lowered once, to a template, and the equation becomes a procedure (`bridge/loops/`) that runs
with the job. A body with effects cannot wait, or be lowered only once, so its loop runs at the call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from ooc import graph
from ooc.blocks.boxes import Shape
from ooc.bridge import fallback
from ooc.bridge.batch_axes import BatchAxes, least_bytes
from ooc.bridge.equations import Equation, bind, bytes_of, nested, node_type, raw_data, with_keys
from ooc.bridge.loops.compiled import Code
from ooc.bridge.loops.patching import Patch, with_patches
from ooc.bridge.loops.procedures import Branch, OneKernel, ScanLoop, WhileLoop
from ooc.bridge.loops.rewriting import rewritten
from ooc.bridge.loops.stepping import Body
from ooc.bridge.rules.moves import stacked
from ooc.bridge.rules.pointwise import Primitive, choose, each
from ooc.graph import Apply, Node
from ooc.jobs.deferred import Procedure, UnboundError, bound, deferred, is_deferred, placeholder
from ooc.kernel import Elementwise
from ooc.ops.core import cast, known_scalar
from ooc.ops.movement import shapes
from ooc.ops.reductions import functions as reductions
from ooc.options import resolve

# Up to this many steps are written out, so that they fuse with each other and with what is around them.
_SHORT_SCAN = 8
# A loop that needs more than this in one piece is better off with code of its own.
_LARGEST_KERNEL = 64 * 2**20
# A loop that handles no more than this in all its steps, or a branch with so little work, takes a few
# milliseconds: less than the jobs that would spare it.
_BRIEF_BYTES, _BRIEF_TERMS = 2**24, 2**20


class Scope(NamedTuple):
    """What the lowering offers to the rule of one equation."""

    # The results of an inner jaxpr for these operands.
    evaluate: Callable[[Any, Sequence[Node]], list[Node]]
    # The equation's results from one kernel.
    in_one_kernel: Callable[[list[Node]], list[Node]]
    # Where the user wrote it.
    line: Callable[[], str]
    # For what is made once for each equation. It also keeps new jaxprs alive, since the lowering knows
    # their equations by identity.
    made: dict[Any, Any]


def _scan(scope: Scope, equation: Equation, *operands: Node) -> list[Node]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    # The parameters that count constants and carries differ between JAX's releases. Ranks do not.
    fixed = sum(v.aval.ndim == inner.ndim for v, inner in zip(equation.invars, body.in_avals, strict=True))
    carried = sum(
        v.aval.ndim == inner.ndim for v, inner in zip(equation.outvars, body.out_avals, strict=True)
    )
    constants, carry = operands[: fixed - carried], list(operands[fixed - carried : fixed])
    steps = range(length)[:: -1 if equation.params["reverse"] else 1]
    if not length:
        return [*carry, *(graph.empty(*node_type(x.aval)) for x in equation.outvars[carried:])]
    if length == 1 or (length <= _SHORT_SCAN and not _holds(equation, "scan", "while")):
        sequences, emitted = [shapes.unstack(x) for x in operands[fixed:]], []
        for step in steps:
            results = scope.evaluate(body, [*constants, *carry, *(sequence[step] for sequence in sequences)])
            carry = results[:carried]
            emitted.append(results[carried:])
        return [*carry, *(stacked(parts, 0) for parts in zip(*emitted[:: steps.step], strict=True))]

    def procedure(lazy: bool) -> ScanLoop:
        step, patches = _with_patches(scope, equation, body, len(constants), carried, lazy)
        lowered = _lowered(functools.partial(scope.evaluate, step), body.jaxpr.invars, lazy)
        brief = length * _most_held(body.jaxpr) <= _BRIEF_BYTES
        # With a carry, a kernel needs all the steps of its inputs at once, where compiled code takes slabs.
        preferred = not carried or (fixed == len(operands) and carried == len(equation.outvars))
        code = _code(equation, jaxpr_as_fun(body), body.jaxpr.invars, lazy)
        other = rewritten(equation, len(constants), carried, _iotas(operands)) if lazy else None
        scope.made[id(other)] = other
        return ScanLoop(
            name=f"scan at {scope.line()}",
            fingerprint=_fingerprint(code, [lowered], operands, steps, len(constants), carried),
            kernel=_one_kernel(scope, equation, preferred, brief) if lazy else None,
            constants=len(constants),
            carried=carried,
            steps=steps,
            code=code,
            body=lowered,
            patches=patches,
            rewritten=other and scope.evaluate(other, _placeholders(equation.invars)),
        )

    return _results(scope, equation, operands, procedure)


def _while(scope: Scope, equation: Equation, *operands: Node) -> list[Node]:
    params = equation.params
    tested, constants = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    stop_together = not params["cond_jaxpr"].out_avals[0].ndim

    def test(given: list[Node]) -> Node:
        return scope.evaluate(params["cond_jaxpr"], [*given[:tested], *given[constants:]])[0]

    def body(step: Any, given: list[Node]) -> list[Node]:
        results = scope.evaluate(step, given[tested:])
        if stop_together:
            return results
        # Under `vmap` the test has a value for each place along the carry's first axes, and those stop apart.
        going, pairs = test(given), zip(results, given[constants:], strict=True)
        return [choose(graph.view(going, range(going.ndim), new.shape), new, old) for new, old in pairs]

    def goes_on(given: list[Node]) -> list[Node]:
        return [reductions.any(going) if (going := test(given)).ndim else going]

    def procedure(lazy: bool) -> WhileLoop:
        counts = constants - tested, len(equation.outvars)
        step, patches = _with_patches(scope, equation, params["body_jaxpr"], *counts, lazy and stop_together)
        parts = [_lowered(part, equation.invars, lazy) for part in (functools.partial(body, step), goes_on)]
        # Nothing tells how many steps it will take. A few hundred is usual.
        brief = 256 * _most_held(params["body_jaxpr"].jaxpr) <= _BRIEF_BYTES
        code = _code(equation, lambda *given: bind(equation, given), equation.invars, lazy)
        return WhileLoop(
            name=f"while_loop at {scope.line()}",
            fingerprint=_fingerprint(code, parts, operands, constants),
            kernel=_one_kernel(scope, equation, True, brief) if lazy else None,
            constants=constants,
            code=code,
            body=parts[0],
            goes_on=parts[1],
            patches=patches,
        )

    return _results(scope, equation, operands, procedure)


def _with_patches(
    scope: Scope, equation: Equation, body: Any, constants: int, carried: int, wanted: bool
) -> tuple[Any, list[Patch]]:
    with equation.ctx.manager:
        step, patches = with_patches(body, constants, carried) if wanted else (body, [])
    scope.made[id(step)] = step
    return step, patches


def _cond(scope: Scope, equation: Equation, index: Node, *operands: Node) -> list[Node]:
    branches = equation.params["branches"]
    if (known := known_scalar(index)) is not None:
        return scope.evaluate(branches[int(known)], operands)

    def procedure(lazy: bool) -> Branch:
        holes = _placeholders(equation.invars[1:])
        templates = [scope.evaluate(branch, holes) for branch in branches]
        brief = max(_most_held(branch.jaxpr) for branch in branches) * 256 <= _BRIEF_BYTES
        return Branch(
            name=f"cond at {scope.line()}",
            fingerprint=_fingerprint(None, templates, operands),
            kernel=_one_kernel(scope, equation, True, True) if brief and _holds(equation, "while") else None,
            branches=templates,
        )

    if (branch := _lazy_procedure(scope, equation, (), procedure)) is None:
        return scope.evaluate(branches[int(fallback.computed([index])[0])], operands)
    if any(map(_is_worth_skipping, graph.walk(x for template in branch.branches for x in template))):
        return deferred(branch, [index, *operands], _types(equation.outvars))
    # Computing every branch takes no job of its own, and fuses.
    cases = zip(*(bound(template, operands) for template in branch.branches), strict=True)
    return [each(Primitive("select_n"), [index, *case], case[0].dtype) for case in cases]


def _is_worth_skipping(node: Node) -> bool:
    """A loop that is not taken might never end."""
    if not isinstance(node, Apply) or isinstance(node.kernel, Elementwise):
        return False
    return is_deferred(node) or math.prod(node.sizes) > _BRIEF_TERMS


def _results(
    scope: Scope, equation: Equation, operands: Sequence[Node], procedure: Callable[[bool], Procedure]
) -> list[Node]:
    if lazy := _lazy_procedure(scope, equation, operands, procedure):
        return deferred(lazy, operands, _types(equation.outvars))
    in_one_piece = sum(BatchAxes(equation, whole=True).footprint().values())
    if 4 * in_one_piece <= resolve({}).budget and not _holds(equation, "ooc_operator"):
        return scope.in_one_kernel(list(operands))
    # This raises if an outer loop is being lowered to a template, which then runs at the call too.
    for reader in graph.readers(operands):
        reader.check()
    return fallback.at_the_call(procedure(False), operands, _types(equation.outvars))


def _lazy_procedure(
    scope: Scope, equation: Equation, operands: Sequence[Node], procedure: Callable[[bool], Any]
) -> Any:
    """None if a part of the equation has to run at the call."""
    if (key := (id(equation), _iotas(operands))) not in scope.made:
        try:
            scope.made[key] = None if _has_effects(equation) else procedure(True)
        except UnboundError:
            scope.made[key] = None
    return scope.made[key]


def _iotas(operands: Sequence[Node]) -> tuple[int, ...]:
    """The positions of those that are `jnp.arange(n)`. A procedure knows no more of their values."""
    vectors = {i: x for i, x in enumerate(operands) if x.ndim == 1 and x.size and x.dtype.kind in "iu"}
    return tuple(i for i, x in vectors.items() if x == cast(graph.iota(x.shape), x.dtype))


def _has_effects(equation: Equation) -> bool:
    """An operator's only effect is to keep its callbacks in order, and here it becomes a product."""
    leaves = (e for e in nested(equation) if not any(True for _ in jaxprs_in_params(e.params)))
    return any(
        e.primitive.name == "pure_callback" or (e.effects and e.primitive.name != "ooc_operator")
        for e in leaves
    )


def _holds(equation: Equation, *primitives: str) -> bool:
    return any(e.primitive.name in primitives for e in nested(equation))


def _types(variables: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
    return [node_type(x.aval) for x in variables]


def _placeholders(variables: Sequence[Any]) -> list[Node]:
    return [placeholder(i, *each) for i, each in enumerate(_types(variables))]


def _lowered(function: Callable[[list[Node]], list[Node]], variables: Sequence[Any], lazy: bool) -> Body:
    return function(_placeholders(variables)) if lazy else function


def _fingerprint(
    code: Code | None, bodies: Sequence[Body], operands: Sequence[Node], *parameters: object
) -> str:
    """Code tells the constants inside a body by their values, and a template only by their identity."""
    digests = [[] if callable(body) else [x.digest for x in body] for body in bodies]
    return graph.digest_of(code.fingerprint if code else digests, len(operands), parameters).hex()


def _one_kernel(scope: Scope, equation: Equation, preferred: bool, brief: bool) -> OneKernel | None:
    if _holds(equation, "ooc_operator") or (needed := least_bytes(equation)) > _LARGEST_KERNEL:
        return None
    return OneKernel(scope.in_one_kernel(_placeholders(equation.invars)), needed, preferred, brief)


def _code(
    equation: Equation, function: Callable[..., Sequence[Any]], variables: Sequence[Any], lazy: bool
) -> Code | None:
    def on_raw_data(*arrays: jax.Array) -> list[jax.Array]:
        return raw_data(function(*with_keys(arrays, variables)))

    # Its callback would run jobs of its own, outside the budget.
    if _holds(equation, "ooc_operator"):
        return None
    # The arrays that an inner `jax.jit` closes over become part of the code.
    bodies = [body for e in (equation, *nested(equation)) for body in jaxprs_in_params(e.params)]
    if (built_in := sum(bytes_of(x.aval) for body in bodies for x in body.constvars)) > _LARGEST_KERNEL:
        return None
    working = built_in + max(map(_most_held, jaxprs_in_params(equation.params)))
    if not lazy:
        return Code(None, working, on_raw_data)
    types = _types(variables)
    try:
        module, fingerprint = fallback.exported(on_raw_data, types, [(None,) * len(x) for x, _ in types])
    except (NotImplementedError, ValueError):
        return None
    return Code(fingerprint, working, module.call)


def _most_held(jaxpr: Any) -> int:
    """The most bytes that the values which a jaxpr makes take at one time, if none were fused away."""
    last_use = {id(x): i for i, equation in enumerate(jaxpr.eqns) for x in equation.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars), len(jaxpr.eqns))
    freed, held, most = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for i, equation in enumerate(jaxpr.eqns):
        inner = max(map(_most_held, jaxprs_in_params(equation.params)), default=0)
        for x in equation.outvars:
            held += bytes_of(x.aval)
            freed[last_use.get(id(x), i)] += bytes_of(x.aval)
        most, held = max(most, held + inner), held - freed[i]
    return most


RULES: dict[str, Callable[..., list[Node]]] = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
