"""Lowers the statements that are frequent in kernels to a few LLVM instructions each.

Numba's generic lowering resolves every operator again, copies an array's descriptor through the stack on each access,
and lets LLVM assume that any store may change any field. Compile time is proportional to the instructions emitted.
Every statement without a special case here takes Numba's own path.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir as llvm
from numba.core import callconv, cgutils, ir, types
from numba.core.lowering import Lower

_SCALAR_TYPES = (types.Integer, types.Float)
_COMPILE_TIME_TYPES = (types.Dispatcher, types.Function, types.Module, types.NumberClass)
_INDEX_TYPE = llvm.IntType(64)
_PREFETCH_OPTIONS = (0, 3, 1)  # for a read, into every level, of the data cache


def are_scalars(numba_types: Sequence[Any]) -> bool:
    """Return whether `numba_types` is not empty and has only integer and float types."""
    return bool(numba_types) and all(isinstance(numba_type, _SCALAR_TYPES) for numba_type in numba_types)


def define_prefetch(typing_context: Any, record_type: Any) -> tuple[Any, Any]:
    """Return the signature and the code generator of an intrinsic that prefetches a record's first and last byte."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        start = builder.bitcast(arguments[0], cgutils.voidptr_t)
        function_type = llvm.FunctionType(llvm.VoidType(), [start.type, *[cgutils.int32_t] * 3])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for pointer in (start, builder.gep(start, [_INDEX_TYPE(record_type.size - 1)])):
            builder.call(prefetch, [pointer, *map(cgutils.int32_t, _PREFETCH_OPTIONS)])
        return context.get_dummy_value()

    return types.none(record_type), generate_code


class KernelLower(Lower):
    """Numba's lowering, with special cases for records, arrays, arithmetic and calls of kernels."""

    def pre_block(self, block: Any) -> None:
        """Skip Numba's search for `try` blocks and deleted variables, which kernels do not have."""

    def lower_inst(self, inst: Any) -> Any:
        """Lower one statement."""
        if isinstance(inst, ir.Assign):
            return self.storevar(self.lower_assign(self.typeof(inst.target.name), inst), inst.target.name)
        if isinstance(inst, ir.SetAttr) and (field := self._locate_field(inst.target, inst.attr, _SCALAR_TYPES)):
            return self._store_scalar(*field, inst.value)
        return super().lower_inst(inst)

    def lower_assign(self, result_type: Any, inst: Any) -> Any:
        """Return the value of an assignment. A function or a module has none at run time."""
        if isinstance(result_type, _COMPILE_TIME_TYPES):
            return self.context.get_value_type(result_type)(None)
        return super().lower_assign(result_type, inst)

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        """Assign `value` to a variable, without loading the old value for reference counting."""
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def lower_expr(self, result_type: Any, expr: Any) -> Any:
        """Return the value of an expression."""
        if expr.op == "getattr" and (field := self._locate_field(expr.value, expr.attr, types.Type)):
            return self._load_value(*field, result_type)
        if expr.op == "static_getitem" and (element := self._locate_element(expr.value, expr.index_var)):
            return self._load_value(*element, result_type)
        return super().lower_expr(result_type, expr)

    def lower_getitem(self, result_type: Any, expr: Any, array: Any, index: Any, signature: Any) -> Any:
        """Return the value of `array[index]`."""
        if element := self._locate_element(array, index):
            return self._load_value(*element, result_type)
        return super().lower_getitem(result_type, expr, array, index, signature)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        """Lower `array[index] = value`."""
        if not isinstance(self.typeof(value.name), types.Record) and (element := self._locate_element(array, index)):
            return self._store_scalar(*element, value)
        return super().lower_setitem(array, index, value, signature)

    def lower_binop(self, result_type: Any, expr: Any, operation: Any) -> Any:
        """Return the value of a binary operation, whose signature type inference has already resolved."""
        signature = self.fndesc.calltypes[expr]
        if operation is operator.pow or not all(type(operand) in _SCALAR_TYPES for operand in signature.args):
            return super().lower_binop(result_type, expr, operation)
        operands = list(map(self._cast_var, (expr.lhs, expr.rhs), signature.args, strict=True))
        result = self.context.get_function(operation, signature)(self.builder, operands)
        return self.context.cast(self.builder, result, signature.return_type, result_type)

    def _lower_call_normal(self, function_type: Any, expr: Any, signature: Any) -> Any:
        if isinstance(function_type, types.Dispatcher) and not isinstance(signature.return_type, types.Optional):
            arguments = self.fold_call_args(function_type, signature, expr.args, expr.vararg, expr.kws)
            return self._call_kernel(function_type.dispatcher.overloads[signature.args], arguments)
        function = getattr(function_type, "typing_key", None)
        if are_scalars([self.typeof(argument.name) for argument in expr.args]):
            if function is bool:
                return self._cast_var(expr.args[0], types.boolean)
            if function in (min, max):
                return self._select_extreme(operator.lt if function is min else operator.gt, expr.args, signature)
        return super()._lower_call_normal(function_type, expr, signature)

    def _select_extreme(self, comparison: Any, variables: list[Any], signature: Any) -> Any:
        """Return the first of `variables` for which no later one satisfies `comparison`, as `min` and `max` do."""
        value_type = signature.return_type
        compare = self.context.get_function(comparison, types.boolean(value_type, value_type))
        result, *values = (self._cast_var(variable, value_type) for variable in variables)
        for value in values:
            result = self.builder.select(compare(self.builder, (value, result)), value, result)
        return result

    def _call_kernel(self, callee: Any, arguments: list[Any]) -> Any:
        """Call a compiled function, which writes any exception directly to this function's exception pointer."""
        builder, descriptor = self.builder, callee.fndesc
        self.library.add_linking_library(callee.library)
        function = self.context.declare_function(self.module, descriptor)
        result = cgutils.alloca_once(builder, function.args[0].type.pointee)
        packed = self.context.get_arg_packer(descriptor.argtypes).as_arguments(builder, arguments)
        status = builder.call(function, [result, self.function.args[1], *packed])
        is_error = builder.and_(
            builder.icmp_signed("!=", status, callconv.RETCODE_OK),
            builder.icmp_signed("!=", status, callconv.RETCODE_NONE),
        )
        with builder.if_then(is_error, likely=False):
            builder.ret(status)
        return self.context.get_returned_value(builder, descriptor.restype, builder.load(result))

    def _locate_field(self, record: Any, name: str, accepted_types: Any) -> tuple[Any, Any, str | None] | None:
        """Return the pointer, type and alias class of a record's field, or None if it needs the generic lowering."""
        record_type = self.typeof(record.name)
        if not (isinstance(record_type, types.Record) and record_type.aligned and name in record_type.fields):
            return None
        field_type, offset = record_type.typeof(name), record_type.offset(name)
        item_type = field_type.dtype if isinstance(field_type, types.NestedArray) else field_type
        if not (isinstance(field_type, accepted_types) and isinstance(item_type, (*_SCALAR_TYPES, types.Record))):
            return None
        data_type = self.context.get_data_type(item_type)
        pointer = cgutils.get_record_member(self.builder, self.loadvar(record.name), offset, data_type)
        return pointer, field_type, f"{name}@{offset}"

    def _locate_element(self, array: Any, index: Any) -> tuple[Any, Any, str | None] | None:
        """Return the same for an element of a contiguous vector.

        In a record's array, a negative `index` is out of bounds. In any other array, it counts from the end.
        """
        array_type = self.typeof(array.name)
        if not (
            isinstance(array_type, types.Array)
            and (array_type.ndim, array_type.layout, array_type.aligned) == (1, "C", True)
            and isinstance(array_type.dtype, (*_SCALAR_TYPES, types.Record))
            and index is not None
            and isinstance(index_type := self.typeof(index.name), types.Integer)
        ):
            return None
        builder, model, alias_class = self.builder, self.context.data_model_manager[array_type], None
        descriptor, position = self.loadvar(array.name), self._cast_var(index, types.intp)
        if isinstance(array_type, types.NestedArray):
            length = _INDEX_TYPE(array_type.shape[0])
            alias_class = f"{array_type.dtype.name}[{array_type.shape[0]}]"
        else:
            length = builder.extract_value(descriptor, [model.get_field_position("shape"), 0])
            if types.unliteral(index_type) in types.signed_domain:
                is_negative = builder.icmp_signed("<", position, _INDEX_TYPE(0))
                position = builder.select(is_negative, builder.add(position, length), position)
        if self.context.enable_boundscheck:
            with builder.if_then(builder.icmp_unsigned(">=", position, length), likely=False):
                self.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
        pointer = builder.gep(model.get(builder, descriptor, "data"), [position], inbounds=True)
        return pointer, array_type.dtype, alias_class

    def _load_value(self, pointer: Any, value_type: Any, alias_class: str | None, result_type: Any) -> Any:
        """Return the scalar at `pointer`, or a view of the record or the array there."""
        if isinstance(value_type, types.Record):
            value = pointer
        elif isinstance(value_type, types.NestedArray):
            value = self._build_descriptor(pointer, value_type)
        else:
            self._set_alias_class(value := self.builder.load(pointer), alias_class)
        return self.context.cast(self.builder, value, value_type, result_type)

    def _build_descriptor(self, pointer: Any, array_type: Any) -> Any:
        """Return Numba's descriptor of a record's array, in which only the data pointer is not a constant."""
        model = self.context.data_model_manager[array_type]
        struct_type = model.get_value_type()
        constants = {
            "nitems": array_type.nitems,
            "itemsize": array_type.size,
            "shape": list(array_type.shape),
            "strides": list(array_type.strides),
        }
        descriptor = struct_type([constants.get(name) for name in model._fields])
        return model.set(self.builder, descriptor, pointer, "data")

    def _store_scalar(self, pointer: Any, scalar_type: Any, alias_class: str | None, value: Any) -> None:
        self._set_alias_class(self.builder.store(self._cast_var(value, scalar_type), pointer), alias_class)

    def _set_alias_class(self, instruction: Any, alias_class: str | None) -> None:
        """Declare to LLVM's type-based alias analysis that accesses of different classes never overlap."""
        if alias_class is not None:
            add_metadata, zero = self.module.add_metadata, _INDEX_TYPE(0)
            node = add_metadata([alias_class, add_metadata(["joulery records"]), zero])
            instruction.set_metadata("tbaa", add_metadata([node, node, zero]))
