"""Mends Triton 3.6's interpreter, which runs the kernels on a CPU when TRITON_INTERPRET=1."""

import functools
from typing import Any

from triton.runtime import interpreter


@functools.cache
def mend_interpreter() -> None:
    """It makes a loop's bound with `int(array)`, which numpy refuses since 2.4."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too
