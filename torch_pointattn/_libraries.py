"""Load the compiled libraries, which register the schemas and kernels."""

import ctypes
import os
from pathlib import Path

import torch

VARIANT = os.environ.get("TORCH_POINTATTN_VARIANT", "")  # of a build for tests
_FOLDER = Path(__file__).parent / f"lib_{VARIANT}".rstrip("_")
CPU_LIBRARY = _FOLDER / "libtorch_pointattn_cpu.so"
CUDA_LIBRARY = _FOLDER / "libtorch_pointattn_cuda.so"


def _load(path: Path) -> ctypes.CDLL:
    torch.ops.load_library(str(path))
    library = ctypes.CDLL(str(path))
    library.torch_pointattn_cpu_target.restype = ctypes.c_char_p
    library.torch_pointattn_free_host_bytes.restype = ctypes.c_int64
    return library


def _cpu_target() -> str:
    if name := LOADED[0].torch_pointattn_cpu_target():
        return name.decode()
    chosen = os.environ.get("TORCH_POINTATTN_CPU", "")
    if chosen not in ("", "portable", "avx2", "avx512"):
        raise ImportError(f"TORCH_POINTATTN_CPU must be portable, avx2 or avx512, got {chosen}")
    raise ImportError(
        f"torch_pointattn was built for {built_cpus()} alone, which this CPU or "
        "TORCH_POINTATTN_CPU rules out; run `make build` here, or `pip install .` for every CPU"
    )


def free_host_bytes() -> int:
    """Return how much more memory this process can fill before Linux kills it."""
    return LOADED[0].torch_pointattn_free_host_bytes()


def built_cpus() -> str:
    """Return the instruction sets in the CPU library."""
    return (_FOLDER / "cpus.txt").read_text()


def built_gpus() -> str:
    """Return the architectures in the CUDA library, in nvcc's names."""
    return (_FOLDER / "gpus.txt").read_text()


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

HAS_CUDA = torch.version.cuda is not None and CUDA_LIBRARY.exists()
LOADED = [_load(path) for path in (CPU_LIBRARY, CUDA_LIBRARY)[: 1 + HAS_CUDA]]
CPU_TARGET = _cpu_target()
