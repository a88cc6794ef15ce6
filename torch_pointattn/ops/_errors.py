"""Errors in the caller's words.

An adapter or a composite calls our operators on its own behalf. It says so beforehand, and a check
that fails, here or in C++, then uses its name and those of its arguments.
"""

import ctypes
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from torch_pointattn import _libraries

_Result = TypeVar("_Result")


class _Caller(threading.local):
    function: str | None = None
    names: Mapping[str, str] = {}


_caller = _Caller()


def call_as(
    function: str | None, names: Mapping[str, str], run: Callable[..., _Result], /, *args: Any
) -> _Result:
    """Run something on behalf of ``function``, unless another function has begun to.

    ``names`` holds what the caller calls each argument of the operators inside.
    """
    if torch.compiler.is_dynamo_compiling():  # The compiled code runs without us.
        return run(*args)
    before = _caller.function, _caller.names
    _caller.function, _caller.names = before[0] or function, names or before[1]
    try:
        return run(*args)
    finally:
        _caller.function, _caller.names = before


def call(op: Callable[..., _Result], names: Mapping[str, str], *args: Any) -> _Result:
    """Call one of our operators, whose arguments the present caller knows by other ``names``."""
    return call_as(None, names, op, *args)


def bad_argument(complaint: str, function: str | None = None) -> RuntimeError:
    """Return the error for a complaint, in the present caller's name or else in ``function``."""
    if not torch.compiler.is_dynamo_compiling():
        function = _caller.function or function
    return RuntimeError(f"{function}: {complaint}" if function else complaint)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
def _namer(argument: bytes | None, answer: int, size: int) -> None:
    """Answer the question of csrc/core/names.h."""
    name = _caller.function if argument is None else _caller.names.get(argument.decode())
    text = (name or "").encode()[: size - 1]
    ctypes.memmove(answer, text + b"\0", len(text) + 1)


for _library in _libraries.LOADED:
    _library.torch_pointattn_set_namer(_namer)
