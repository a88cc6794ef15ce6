"""Load the compiled libraries, which register the schemas and kernels."""

import ctypes
import os
from pathlib import Path

import torch

_FOLDER = "lib_sanitized" if os.environ.get("TORCH_POINTATTN_SANITIZE") == "1" else "lib"
CPU_LIBRARY = Path(__file__).parent / _FOLDER / "libtorch_pointattn_cpu.so"
CUDA_LIBRARY = CPU_LIBRARY.with_name("libtorch_pointattn_cuda.so")


def _cpu_target() -> str:
    function = ctypes.CDLL(str(CPU_LIBRARY)).torch_pointattn_cpu_target
    function.restype = ctypes.c_char_p
    name: bytes | None = function()
    if name is None:
        chosen = os.environ.get("TORCH_POINTATTN_CPU")
        raise ImportError(f"TORCH_POINTATTN_CPU must be portable, avx2 or avx512, got {chosen}")
    return name.decode()


def free_host_bytes() -> int:
    """Return how much more memory this process can fill before Linux kills it."""
    function = ctypes.CDLL(str(CPU_LIBRARY)).torch_pointattn_free_host_bytes
    function.restype = ctypes.c_int64
    return int(function())


def built_gpus() -> str:
    """Return the architectures in the CUDA library, in nvcc's names."""
    return CUDA_LIBRARY.with_name("gpus.txt").read_text()


if torch.__version__ < "2.10.0a0":
    raise ImportError(
        f"torch_pointattn needs PyTorch 2.10 or later, got {torch.__version__}; "
        "run: pip install -U torch"
    )
if not CPU_LIBRARY.exists():
    raise ImportError(
        f"torch_pointattn is not compiled: {CPU_LIBRARY} is missing. "
        "Run `pip install .` or `make build` in the checkout."
    )

torch.ops.load_library(str(CPU_LIBRARY))
CPU_TARGET = _cpu_target()
HAS_CUDA = torch.version.cuda is not None and CUDA_LIBRARY.exists()
if HAS_CUDA:
    torch.ops.load_library(str(CUDA_LIBRARY))
