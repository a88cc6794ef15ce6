"""Package the libraries that ``build_libraries.py`` compiles; the rest is in pyproject.toml."""

import contextlib
import os
import runpy
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


def announce(message: str) -> None:
    """pip hides a build's output, so this also writes to pip's own terminal or pipe."""
    print(message, flush=True)
    stream = Path(f"/proc/{os.getppid()}/fd/2")
    with contextlib.suppress(OSError):
        if not stream.is_file():
            stream.write_text(f"\n{message}; this takes minutes, and pip -v shows the progress\n")


class BuildLibraries(build_ext):
    """Build into the checkout, which is all that an editable install needs, and copy from there."""

    def run(self) -> None:
        libraries = runpy.run_path("build_libraries.py")["build"](announce)
        if not self.inplace:
            target = Path(self.build_lib, "torch_pointattn", "lib")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(libraries, target)


class WheelForEveryPython(bdist_wheel):
    """The libraries do not link to Python, so only the platform belongs in the tag."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("torch_pointattn.lib", sources=[])],  # makes setuptools run build_ext
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForEveryPython},
)
