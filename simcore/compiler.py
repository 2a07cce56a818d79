"""Compiler pipelines that run only the passes that kernels need, and LLVM once for each entry point.

By default, Numba runs 25 passes on every kernel, then optimizes it and emits machine code, and does that again in each
of its callers. Kernels have no closures, generators, array expressions, `with` or `try` blocks, or reference counts.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import Linkage
from numba.core import rewrites, ssa
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.ir_utils import build_definitions
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import NativeLowering, NoPythonBackend, PreLowerStripPhis
from numba.core.untyped_passes import FixupArgs, TranslateByteCode

from simcore.inference import infer_types
from simcore.lowering import KernelLower


class _UnoptimizedLibrary(JITCodeLibrary):
    """A library that does not optimize each function when it is added."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _KernelLibrary(_UnoptimizedLibrary):
    """A library that stores the LLVM IR of one kernel, without its callees, for entry points to link."""

    def finalize(self) -> None:
        self._finalized = True


class _EntryLibrary(_UnoptimizedLibrary):
    """A library that links each kernel that an entry point can reach once, and optimizes them together."""

    def finalize(self) -> None:
        module = self._final_module
        self._exported_names = {
            function.name for function in self.get_defined_functions() if function.linkage == Linkage.external
        }
        libraries, self._linking_libraries = list(dict.fromkeys(self._linking_libraries)), []
        for library in libraries:  # a breadth-first search, which appends to the list
            if isinstance(library, _KernelLibrary):
                module.link_in(library._final_module, preserve=True)
                libraries += [callee for callee in dict.fromkeys(library._linking_libraries) if callee not in libraries]
            else:
                self._linking_libraries.append(library)
        super().finalize()

    def _optimize_final_module(self) -> None:
        # Internal copies can be specialized, and cannot collide with symbols in another entry point's cached code.
        for function in self.get_defined_functions():
            if function.name not in self._exported_names:
                function.linkage = Linkage.internal
        pass_builder = self._codegen._pass_builder()
        pass_builder.getModulePassManager().run(self._final_module, pass_builder)


class _KernelLowering(NativeLowering):
    lowering_class = KernelLower


class _MinimalCompiler(Compiler):
    """The passes that kernels and entry points share."""

    def _compile_core(self) -> Any:
        state = self.state
        with ConfigStack().enter(state.flags.copy()):
            TranslateByteCode().run_pass(state)
            FixupArgs().run_pass(state)
            rewrites.rewrite_registry.apply("before-inference", state)
            state.func_ir = ssa.reconstruct_ssa(state.func_ir)
            state.func_ir._definitions = build_definitions(state.func_ir.blocks)
            infer_types(state)
            state.func_ir = PreLowerStripPhis()._strip_phi_nodes(state.func_ir)
            _KernelLowering().run_pass(state)
            NoPythonBackend().run_pass(state)
        result = state.cr
        result.fndesc.typemap = result.fndesc.calltypes = None  # callers need only the signature
        state.clear()
        gc.collect(0)  # most garbage is this function's IR, which nothing has promoted to an older generation
        return result


class KernelCompiler(_MinimalCompiler):
    """The pipeline for kernels, which stops before optimization."""

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` to LLVM IR, and register it for compiled callers."""
        state = self.state
        state.library = library = _KernelLibrary(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = True
        result = super().compile_extra(function)
        key = library.__sizeof__  # callers need a built-in function as the lookup key, but never call it
        result.target_context.insert_user_function(key, result.fndesc, [library])
        return result._replace(entry_point=key)


class EntryCompiler(_MinimalCompiler):
    """The pipeline for entry points, which optimizes all linked kernels together."""

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` to cacheable machine code."""
        self.state.library = _EntryLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        with _pause_garbage_collection():
            return super().compile_extra(function)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector, which would traverse the compiler's many live objects repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
