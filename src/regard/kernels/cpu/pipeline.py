"""Numba's compiler, without its last stage.

Only a whole kernel is ever run, and `objects` makes its machine code. Numba would make some for each piece too, which
takes over a quarter of the time.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    def _finalize_final_module(self) -> None:
        """Numba writes to the module's globals, so its engine gets a copy in which only the functions are left out."""
        whole: Any = self._final_module  # type: ignore[has-type]
        self._final_module = whole.clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = whole


class OnlyIR(Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
