"""Compile the CPU and CUDA libraries with ninja into ``torch_pointattn/lib``.

``setup.py`` calls this; run it directly to rebuild a checkout.

Environment:
    CXX: the C++20 compiler, which nvcc uses too.
    CUDA_HOME: the toolkit, if ``nvcc`` is neither on the PATH nor under ``/usr/local/cuda``.
    TORCH_CUDA_ARCH_LIST: GPUs to build for, such as ``"8.0 9.0+PTX"``, ``Ampere`` or ``all``.
    TORCH_POINTATTN_CUDA: 0 leaves CUDA out, and 1 makes a missing ``nvcc`` an error.
    MAX_JOBS: how many compilers run at once.
    TORCH_POINTATTN_SANITIZE: 1 builds the CPU library with AddressSanitizer and UBSan instead, into
        ``torch_pointattn/lib_sanitized``.
"""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "csrc"
SANITIZED = "_sanitized" if os.environ.get("TORCH_POINTATTN_SANITIZE") == "1" else ""
OBJECTS = ROOT / "build" / f"objects{SANITIZED}"
LIBRARIES = ROOT / "torch_pointattn" / f"lib{SANITIZED}"

OLDEST_TORCH = "0x020a000000000000"  # 2.10, in the stable ABI's encoding
OLDEST_GPU = 75
OLDEST_TOOLKIT = 12  # the first with C++20
NAMED_GPUS = {  # as torch.utils.cpp_extension reads them
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
SANITIZER_FLAGS = [
    *("-O1", "-g1", "-D_GLIBCXX_ASSERTIONS", "-fno-sanitize-recover=all"),
    "-fsanitize=address,undefined,float-cast-overflow",
]

# Ascending. Where objects share an inline function the linker keeps the first copy, so this
# order keeps wide instructions out of the code that every CPU runs.
CPU_TARGETS = {
    "portable": "",
    "avx2": "-mavx2 -mfma -mf16c",
    "avx512": "-mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl",
}

# Geometry rounds every product on its own, as stock PyTorch does, so that all devices find the
# same distances. It also writes its kernels once, as lambdas.
GEOMETRY_FLAGS = {"cxx": "-ffp-contract=off", "nvcc": "--fmad=false --extended-lambda"}

RULES = """\
rule cxx
  command = $cxx $common -fPIC -fvisibility=hidden -ffp-contract=fast -Wall -Wno-psabi $flags \
-MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $out
rule nvcc
  command = $nvcc $common -Xcompiler=-fPIC,-fvisibility=hidden --expt-relaxed-constexpr $flags \
-MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $out
rule link
  command = $linker -shared $in $link -o $out
  description = $out
"""


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _find_torch() -> tuple[Path, Path]:
    """Return the folders of PyTorch's headers and of its libraries."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("torch_pointattn: PyTorch is not installed; run: pip install torch")
    folder = Path(spec.origin).parent
    headers = folder / "include"
    if not (headers / "torch").exists():  # conda keeps them in the environment's own folder
        headers = (folder / "../../../../include").resolve()
    if not (headers / "torch/csrc/stable/device.h").exists():
        raise SystemExit(
            "torch_pointattn: PyTorch 2.10 or later is needed; run: pip install -U torch"
        )
    return headers, folder / "lib"


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise SystemExit(f"torch_pointattn: {command[0]} was not found; install g++ or set CXX")
    probe = [*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    source = "#include <bit>\nint bits = std::bit_cast<int>(1.f);"
    if subprocess.run(probe, input=source, capture_output=True, text=True).returncode:
        raise SystemExit(
            f"torch_pointattn: {command[0]} does not compile C++20; install g++ 11 or later, and "
            "name it in CXX"
        )
    return command


def _host_compiler(command: list[str]) -> Path:
    """Return one program for nvcc to call, as CXX may be several words, such as ``ccache g++``."""
    program = Path(shutil.which(command[0]) or command[0]).absolute()
    if len(command) == 1:
        return program
    script = OBJECTS / f"cxx-{zlib.crc32(shlex.join(command).encode()):08x}" / "c++"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.join([str(program), *command[1:]])} "$@"\n')
    script.chmod(0o755)
    return script


def _find_ninja() -> str:
    if importlib.util.find_spec("ninja") is not None:
        bundled = shutil.which("ninja", path=importlib.import_module("ninja").BIN_DIR)
        if bundled:
            return bundled
    if found := shutil.which("ninja"):
        return found
    raise SystemExit("torch_pointattn: ninja was not found; run: pip install ninja")


def _find_nvcc() -> str | None:
    wanted = os.environ.get("TORCH_POINTATTN_CUDA")
    if wanted == "0" or SANITIZED:
        return None
    home = os.environ.get("CUDA_HOME")
    places = ([f"{home}/bin/nvcc"] if home else []) + ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None and wanted == "1":
        raise SystemExit("torch_pointattn: nvcc was not found; put it on the PATH or set CUDA_HOME")
    if nvcc is not None:
        _check_toolkit(nvcc)
    return nvcc


def _version_after(label: str, *command: str) -> tuple[int, ...] | None:
    try:
        match = re.search(rf"{label} (\d+)\.(\d+)", _output(*command))
    except (OSError, subprocess.CalledProcessError):
        return None
    return tuple(map(int, match.groups())) if match else None


def _check_toolkit(nvcc: str) -> None:
    """PyTorch's own CUDA version does not matter, as we link the runtime in; the driver's does."""
    toolkit = _version_after("release", nvcc, "--version")
    driver = _version_after("CUDA Version:", "nvidia-smi")
    if toolkit is None:
        problem, wanted = "does not tell its version", "another toolkit"
    elif toolkit[0] < OLDEST_TOOLKIT:
        problem, wanted = f"is of CUDA {toolkit[0]}.{toolkit[1]}", f"CUDA {OLDEST_TOOLKIT} or later"
    elif driver and driver[0] < toolkit[0] and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        problem = f"is of CUDA {toolkit[0]}, and the driver supports {driver[0]}.{driver[1]}"
        wanted = "an older toolkit, update the driver, name other GPUs in TORCH_CUDA_ARCH_LIST"
    else:
        return
    raise SystemExit(
        f"torch_pointattn: {nvcc} {problem}; set CUDA_HOME to {wanted}, or set "
        "TORCH_POINTATTN_CUDA=0 to build for the CPU alone"
    )


def _visible_gpus() -> set[int]:
    try:
        listing = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except (OSError, subprocess.CalledProcessError):
        return set()
    return {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)", listing, re.M)}


def cuda_architectures(nvcc: str) -> list[str]:
    """Return nvcc's names for the code to build: ``sm_90`` is machine code, ``compute_90`` PTX."""
    known = {int(n) for n in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))}
    known = {gpu for gpu in known if gpu >= OLDEST_GPU}
    # Machine code also runs on the later GPUs of its generation, and PTX on later generations.
    firsts = {min(other for other in known if other // 10 == gpu // 10) for gpu in known}
    every = [f"sm_{gpu}" for gpu in sorted({*firsts, max(known)})] + [f"compute_{max(known)}"]
    names = []
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    for entry in " ".join(NAMED_GPUS.get(entry, entry) for entry in entries).split():
        if entry.lower() == "all":
            return every
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(
                f"torch_pointattn: TORCH_CUDA_ARCH_LIST takes entries like 9.0+PTX or Hopper, "
                f"got {entry}"
            )
        gpu = int(match[1] + match[2])
        if gpu not in known:  # Containers often set a long list that is meant for other packages.
            print(f"torch_pointattn: skipping {entry}, which is below 7.5 or unknown to this nvcc")
            continue
        names += [f"sm_{gpu}{match[3]}"] + ([f"compute_{gpu}{match[3]}"] if match[4] else [])
    return (
        [*dict.fromkeys(names)] or [f"sm_{gpu}" for gpu in sorted(_visible_gpus() & known)] or every
    )


def _escape(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", os.path.relpath(path, OBJECTS))


def _shell(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


class _Library:
    """The ninja statements for one shared library."""

    def __init__(self, name: str) -> None:
        self.file = f"libtorch_pointattn_{name}.so"
        self.statements: list[str] = []
        self._objects: list[str] = []

    def compile(self, rule: str, sources: Iterable[Path], variant: str, flags: str) -> None:
        for source in sorted(sources):
            output = f"{variant}/{source.relative_to(SOURCES)}.o"
            self._objects.append(output)
            own = GEOMETRY_FLAGS[rule] if source.is_relative_to(SOURCES / "geometry") else ""
            self.statements += [
                f"build {output}: {rule} {_escape(source)}",
                f"  flags = {flags} {own}",
            ]

    def link(self, linker: str) -> None:
        self.statements += [
            f"build {self.file}: link {' '.join(self._objects)}",
            f"  linker = {linker}",
        ]


def _shared_sources() -> list[Path]:
    return [*SOURCES.glob("common/*.cpp"), *SOURCES.glob("*/ops.cpp")]


def _cpu_library() -> _Library:
    library = _Library("cpu")
    own = [*SOURCES.glob("common/cpu/*.cpp"), *SOURCES.glob("*/schemas.cpp")]
    library.compile("cxx", _shared_sources() + own, "cpu", "")
    kernels = {*SOURCES.glob("*/cpu.cpp"), *SOURCES.glob("*/cpu/*.cpp")} - {*own}
    for target in CPU_TARGETS if platform.machine() == "x86_64" else ["portable"]:
        flags = f"-DPOINTATTN_TARGET={target} {CPU_TARGETS[target]}"
        library.compile("cxx", kernels, target, flags)
    library.link("$cxx")
    return library


def _cuda_library(nvcc: str, names: list[str]) -> _Library:
    library = _Library("cuda")
    library.compile("cxx", _shared_sources(), "cuda", "-DPOINTATTN_CUDA")
    codes = [f"-gencode=arch={name.replace('sm', 'compute')},code={name}" for name in names]
    flags = _shell("-DPOINTATTN_CUDA", "-Xfatbin=-compress-all", *codes)
    library.compile("nvcc", SOURCES.rglob("*.cu"), "cuda", flags)
    library.link(f"$nvcc {codes[0]}")
    return library


def build() -> Path:
    """Bring the libraries up to date, and return their folder."""
    headers, torch_libraries = _find_torch()
    compiler, nvcc = _find_compiler(), _find_nvcc()
    if nvcc is None:
        print("torch_pointattn: building for the CPU alone")
    gpus = cuda_architectures(nvcc) if nvcc else []
    libraries = [_cpu_library()] + ([_cuda_library(nvcc, gpus)] if nvcc else [])
    common = ["-std=c++20", "-O3", f"-DTORCH_TARGET_VERSION={OLDEST_TORCH}", f"-I{SOURCES}"]
    sanitizers = SANITIZER_FLAGS if SANITIZED else []
    exports = ["-Xlinker", f"--version-script={SOURCES / 'exports.map'}"]
    lines = [
        f"cxx = {_shell(*compiler)}",
        f"nvcc = {_shell(nvcc or 'nvcc', '-ccbin', _host_compiler(compiler))}",
        f"common = {_shell(*common, *sanitizers, '-isystem', headers)}",
        f"link = {_shell(*exports, *sanitizers, f'-L{torch_libraries}', '-ltorch_cpu', '-ldl')}",
        RULES,
        *(statement for library in libraries for statement in library.statements),
    ]
    OBJECTS.mkdir(parents=True, exist_ok=True)
    (OBJECTS / "build.ninja").write_text("\n".join(lines) + "\n")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if subprocess.run([_find_ninja(), "-C", str(OBJECTS), "-j", jobs], check=False).returncode:
        raise SystemExit("torch_pointattn: the build failed; see the compiler's messages above")

    # Removed rather than overwritten: a running process may have the old files mapped.
    shutil.rmtree(LIBRARIES, ignore_errors=True)
    LIBRARIES.mkdir(parents=True)
    for library in libraries:
        shutil.copy(OBJECTS / library.file, LIBRARIES)
    (LIBRARIES / "gpus.txt").write_text(" ".join(gpus))
    return LIBRARIES


if __name__ == "__main__":
    build()
