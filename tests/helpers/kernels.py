"""Ask which CUDA kernel served a call, and rule out the more specialised ones."""

import contextlib
import ctypes
from collections.abc import Iterator

from torch_pointattn import _libraries

# A kernel whose name continues another's is a special case of it. The last kernel of each operator
# serves every call. A launch with feeders is named twice, with and without them.
KERNELS = {
    "neighbor_attention": ("graph.plain", "graph.staged.cubic", "graph.staged", "graph.cached"),
    "window_attention": (
        *("window.plain.one_pass", "window.plain.fed", "window.plain"),
        *("window.bias", "window.tables.cubic", "window.tables"),
        *("window.lookup.cubic", "window.lookup", "window.general"),
    ),
}

_Watcher = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_bool)  # csrc/core/choices.h


@contextlib.contextmanager
def watch(force: str | None = None) -> Iterator[list[str]]:
    """Yield a list that gains the name of each kernel that runs, in any thread.

    With ``force``, a call takes that kernel if it can, and otherwise the one that serves every
    call. Watching makes the host wait for the GPU.
    """
    if force is not None and not any(force in names for names in KERNELS.values()):
        raise ValueError(f"force must be one of {[*KERNELS.values()]}, got {force}")
    seen: list[str] = []

    @_Watcher
    def watcher(name: bytes, has_run: bool) -> bool:
        if has_run:
            seen.append(name.decode())
        return force is None or f"{force}.".startswith(f"{name.decode()}.")

    set_watcher = _libraries.LOADED[-1].torch_pointattn_set_watcher
    set_watcher(watcher)
    try:
        yield seen
    finally:
        set_watcher(None)
