"""``python -m torch_pointattn``: print what was built, and check each operator on each device."""

import sys

import torch

import torch_pointattn
from torch_pointattn import _libraries
from torch_pointattn.testing.compare import (
    TOLERANCE,
    find_operator,
    find_reference,
    identical,
    output_and_gradients,
    place,
    relative_error,
)
from torch_pointattn.testing.inputs import GEOMETRY, OPERATORS, Sizes, draw_arguments, draw_clouds


def _describe_cuda() -> str:
    if not _libraries.CUDA_LIBRARY.exists():
        return "not built"
    unused = "" if _libraries.HAS_CUDA else " (not loaded: this PyTorch has no CUDA)"
    return _libraries.built_gpus() + unused


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.get_num_threads()} threads)"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{device} ({torch.cuda.get_device_name(device)}, sm_{major}{minor})"


def _check_features(name: str, device: torch.device) -> tuple[bool, str]:
    args = place(draw_arguments(name, Sizes(mask=None)), device, torch.float32)
    expected = output_and_gradients(find_reference(name), place(args, "cpu", torch.float64))
    error = max(map(relative_error, output_and_gradients(find_operator(name), args), expected))
    return error <= TOLERANCE[torch.float32], f"{error:.1e}"


def _check_geometry(name: str, device: torch.device) -> tuple[bool, str]:
    xyz, ptr = draw_clouds(300, 1100)
    actual = GEOMETRY[name](find_operator(name), xyz.to(device), ptr.to(device))
    same = identical(actual, GEOMETRY[name](find_reference(name), xyz, ptr))
    return same, "exact" if same else "differs from brute force"


def _check(name: str, device: torch.device) -> tuple[bool, str]:
    try:
        return (_check_geometry if name in GEOMETRY else _check_features)(name, device)
    except RuntimeError as failure:
        return False, str(failure).splitlines()[0]


def _main() -> int:
    print(f"torch_pointattn {torch_pointattn.__version__}, PyTorch {torch.__version__}")
    print(f"CPU kernels:  {_libraries.CPU_TARGET}")
    print(f"CUDA kernels: {_describe_cuda()}")
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    failures = 0
    for device in [torch.device("cpu"), *gpus]:
        print(f"\n{_describe(device)}: float32 outputs and gradients against float64")
        for name in (*OPERATORS, *GEOMETRY):
            passed, detail = _check(name, device)
            failures += not passed
            print(f"  {name:<40}{'ok' if passed else 'FAILED':<8}{detail}")
    print(f"\n{failures} checks failed" if failures else "\nAll checks passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(_main())
