"""Errors that name a file, and outputs that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class FileError(Exception):
    """One line that names a file, and what is wrong with it."""


@contextmanager
def blaming(path: Path, problem: str) -> Iterator[None]:
    """Turn any error of a file's reader or writer into a FileError."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"{path}: {error.strerror or error}") from None
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise FileError(f"{path} {problem} ({cause or type(error).__name__})") from None


def check_new(path: Path) -> None:
    """Refuse an output that exists or has no folder, before the work begins."""
    if os.path.lexists(path):
        raise FileError(f"{path} exists already; name a new file")
    if not path.parent.is_dir():
        raise FileError(f"{path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"{path}: the folder {path.parent} cannot be written")


@contextmanager
def writing(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a draft's path. The file appears whole, or not at all."""
    draft = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        with blaming(path, "cannot be written"):
            yield draft
            if not replace:
                check_new(path)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
