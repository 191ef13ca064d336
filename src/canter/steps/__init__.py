"""The plumbing of one step: signalling, taking in what the envs return, and recording it.

`plain.py` says what each part does. `_kernel.c` does the same in a fraction of the time, and is built at installation
if there is a C compiler.
"""

from typing import TYPE_CHECKING

from canter.steps import plain

__all__ = ["kernel", "plain"]

if TYPE_CHECKING:
    kernel = plain
else:
    try:
        import canter.steps._kernel as kernel
    except ImportError:
        kernel = plain
