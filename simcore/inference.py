"""Type inference for kernels: Numba's algorithm, without the work that it repeats for every statement."""

import operator
from typing import Any

from numba.core import errors, typeinfer, types

from simcore.lowering import are_scalars

_OPERATORS = frozenset(value for value in vars(operator).values() if callable(value))
_SIGNATURES: dict[tuple[Any, ...], Any] = {}  # by operator and argument types


class _MemoizingInferer(typeinfer.TypeInferer):
    """An inferer that resolves each operator once for each list of argument types, and compiles no `min` or `max`."""

    def resolve_call(self, function_type: Any, arguments: Any, keywords: Any) -> Any:
        function = function_type.typing_key if isinstance(function_type, types.Function) else function_type
        if function in (min, max) and are_scalars(arguments):
            value_type = self.context.unify_types(*map(types.unliteral, arguments))
            return value_type(*[value_type] * len(arguments))
        if function not in _OPERATORS:
            return super().resolve_call(function_type, arguments, keywords)
        if (key := (function, *arguments)) not in _SIGNATURES:
            _SIGNATURES[key] = super().resolve_call(function_type, arguments, keywords)
        return _SIGNATURES[key]


class _Constraints(typeinfer.ConstraintNetwork):
    """Constraints that are applied without installing a warning filter for each."""

    def propagate(self, inferer: Any) -> list[Exception]:
        failures: list[Exception] = []
        for constraint in self.constraints:
            try:
                constraint(inferer)
            except errors.TypingError as error:  # it may resolve in a later iteration
                failures.append(error)
        return failures


def infer_types(state: Any) -> None:
    """Set `typemap`, `return_type` and `calltypes` in a compiler's `state`.

    Raises:
        numba.TypingError: A statement has no valid type.
    """
    warnings = errors.WarningsFixer(errors.NumbaWarning)  # type: ignore[attr-defined]
    inferer = _MemoizingInferer(state.typingctx, state.func_ir, warnings)
    inferer.constraints = _Constraints()
    with state.typingctx.callstack.register(state.targetctx.target, inferer, state.func_id, state.args):
        for index, (name, argument_type) in enumerate(zip(state.func_ir.arg_names, state.args, strict=True)):
            inferer.seed_argument(name, index, argument_type)
        inferer.build_constraint()
        inferer.propagate()
        state.typemap, state.return_type, state.calltypes = inferer.unify()
