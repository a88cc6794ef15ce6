"""Read scans from LAS, LAZ and .npz files, and write classified copies.

An .npz file holds ``xyz`` and perhaps ``ground``, or several scans as ``NAME_xyz`` and
``NAME_ground``. In a LAS or LAZ file, ground is class 2.
"""

import importlib
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from examples.scenes import Scene

CHUNK = 1_000_000  # points
UNCLASSIFIED, GROUND = 1, 2
LAS_SUFFIXES = (".las", ".laz")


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


def is_las(path: Path) -> bool:
    """Tell LAS and LAZ from .npz by the first bytes, and refuse all else."""
    with blaming(path, "cannot be read"), path.open("rb") as file:
        start = file.read(4)
    if not start:
        raise FileError(f"{path} is empty")
    if start != b"LASF" and start[:2] != b"PK":
        raise FileError(f"{path} is of an unknown format; LAS, LAZ and .npz can be read")
    return start == b"LASF"


def _laspy(path: Path) -> Any:
    try:
        return importlib.import_module("laspy")
    except ImportError:
        raise FileError(f"{path} needs laspy; run: pip install 'laspy[lazrs]'") from None


def _centred(xyz: np.ndarray, centre: np.ndarray) -> Tensor:
    """Survey coordinates are too large for float32, so the subtraction is in float64."""
    return torch.from_numpy(xyz.astype(np.float64) - centre).float()


def _check_length(path: Path, header: Any) -> None:
    """laspy lets a short file pass, also if the cut is in the records after the points."""
    end, size = header.offset_to_point_data, path.stat().st_size
    if not header.are_points_compressed:
        end += header.point_count * header.point_format.size
    record = header.start_of_first_evlr
    with path.open("rb") as file:
        for _ in range(header.number_of_evlrs):
            if end <= size:
                file.seek(record + 20)  # where the 60 bytes of its header give its length
                end = record = record + 60 + int.from_bytes(file.read(8), "little")
    if size < end:
        raise FileError(f"{path} is truncated: it has {size} bytes of at least {end}")


def _read_las(path: Path) -> Scene:
    with blaming(path, "is truncated or damaged"), _laspy(path).open(path) as reader:
        header, chunks, centre = reader.header, [], None
        _check_length(path, header)
        for points in reader.chunk_iterator(CHUNK):
            xyz = np.column_stack([points.x, points.y, points.z])
            centre = xyz.mean(0) if centre is None else centre
            ground = torch.from_numpy(np.asarray(points.classification) == GROUND)
            chunks.append((_centred(xyz, centre), ground))
    if not chunks:
        raise FileError(f"{path} holds no points")
    return Scene(path.stem, *map(torch.cat, zip(*chunks, strict=True)))


def _prefixes(arrays: Any) -> list[str]:
    return sorted(key[:-3] for key in arrays if key == "xyz" or key.endswith("_xyz"))


def _read_npz(path: Path) -> list[Scene]:
    scenes = []
    with blaming(path, "is truncated or damaged"), path.open("rb") as file, np.load(file) as arrays:
        for prefix in _prefixes(arrays):
            xyz, ground = arrays[f"{prefix}xyz"], arrays.get(f"{prefix}ground")
            if xyz.ndim != 2 or xyz.shape[1] != 3 or xyz.dtype.kind not in "fiu":
                raise FileError(f"{path}: {prefix}xyz must be (N, 3) numbers, got {xyz.shape}")
            if len(xyz) == 0:
                raise FileError(f"{path}: {prefix}xyz holds no points")
            ground = np.zeros(len(xyz), bool) if ground is None else ground
            if ground.shape != (len(xyz),):
                raise FileError(f"{path}: {prefix}ground must be ({len(xyz)},), got {ground.shape}")
            centre, points = xyz.mean(0, np.float64), torch.empty(xyz.shape)
            for i in range(0, len(xyz), CHUNK):
                points[i : i + CHUNK] = _centred(xyz[i : i + CHUNK], centre)
            scenes.append(Scene(prefix[:-1] or path.stem, points, torch.from_numpy(ground != 0)))
    if not scenes:
        raise FileError(f"{path} holds no array named xyz or NAME_xyz")
    return scenes


def read_scenes(path: Path) -> list[Scene]:
    """Return the scans in a file, each near the origin."""
    scenes = [_read_las(path)] if is_las(path) else _read_npz(path)
    for scene in scenes:
        if not all(end.isfinite() for end in scene.xyz.aminmax()):
            raise FileError(f"{path}: the coordinates of {scene.name} must be finite")
    return scenes


def check_output(source: Path, target: Path) -> None:
    """Refuse a target that exists, or that cannot hold all that the source does."""
    suffixes = LAS_SUFFIXES if is_las(source) else (".npz",)
    check_new(target)
    if target.suffix.lower() not in suffixes:
        raise FileError(f"{target} must end in {' or '.join(suffixes)}, to keep all of {source}")


def _write_las(source: Path, target: Path, ground: np.ndarray) -> None:
    """Other points keep their class, unless that is ground or "never classified"."""
    laspy = _laspy(source)
    with laspy.open(source) as reader, laspy.open(target, "w", header=reader.header) as writer:
        for number, points in enumerate(reader.chunk_iterator(CHUNK)):
            old = np.asarray(points.classification)
            others = np.where((old == 0) | (old == GROUND), UNCLASSIFIED, old)
            points.classification = np.where(ground[number * CHUNK :][:CHUNK], GROUND, others)
            writer.write_points(points)
        if reader.header.evlrs:
            writer.write_evlrs(reader.header.evlrs)


def _write_npz(source: Path, target: Path, grounds: Sequence[np.ndarray]) -> None:
    """The other arrays are copied unread."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        prefixes = _prefixes(name.removesuffix(".npy") for name in old.namelist())
        added = {f"{p}predicted_ground.npy": g for p, g in zip(prefixes, grounds, strict=True)}
        for name in dict.fromkeys([*old.namelist(), *added]):
            with new.open(name, "w", force_zip64=True) as file:
                if name in added:
                    np.save(file, added[name])
                else:
                    with old.open(name) as member:
                        shutil.copyfileobj(member, file)


def write_classified(source: Path, target: Path, grounds: Sequence[Tensor]) -> None:
    """Copy a file, with a prediction for each of its scans."""
    check_output(source, target)
    with writing(target) as draft:
        if is_las(source):
            _write_las(source, draft, grounds[0].numpy())
        else:
            _write_npz(source, draft, [ground.numpy() for ground in grounds])
