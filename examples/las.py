"""Read LAS and LAZ files, and copy them with new classes.

A scan leaves out the points that are withheld or classed as noise. Of the others, only those that
are unclassified or ground may change their class.
"""

import io
from pathlib import Path
from typing import Any

import laspy
import lazrs
import numpy as np
import torch

from examples.paths import FileError, blaming
from examples.scenes import CHUNK, Scene, centred
from examples.units import metres_per_unit

UNCLASSIFIED, GROUND, NOISE = 1, 2, (7, 18)


def _is_usable(points: Any) -> np.ndarray:
    return ~(np.asarray(points.withheld, bool) | np.isin(np.asarray(points.classification), NOISE))


def read(path: Path) -> Scene:
    """Return the usable points, in metres and near the origin."""
    with blaming(path, "is truncated or damaged"), laspy.open(path) as reader:
        _check_length(path, reader.header)
        factors, chunks, centre = metres_per_unit(path, reader.header), [], None
        for points in reader.chunk_iterator(CHUNK):
            if not (usable := _is_usable(points)).any():
                continue
            xyz = np.column_stack([points.x, points.y, points.z])[usable] * factors
            centre = xyz.mean(0) if centre is None else centre
            classes = torch.from_numpy(np.asarray(points.classification)[usable])
            chunks.append((centred(xyz, centre), classes == GROUND, classes > GROUND))
    if not chunks:
        raise FileError(f"{path} holds no points, other than withheld ones and noise")
    return Scene(path.stem, *map(torch.cat, zip(*chunks, strict=True)))


def check_copy(path: Path, compressed: bool) -> None:
    """Refuse a file that ``write`` would fail on, or would not copy whole."""
    with blaming(path, "is truncated or damaged"), laspy.open(path) as reader:
        header = reader.header
    if header.start_of_waveform_data_packet_record:
        raise FileError(f"{path} holds waveforms, which a copy would lose")
    with (
        blaming(path, "cannot be copied"),
        laspy.open(io.BytesIO(), "w", header=header, do_compress=compressed) as writer,
    ):
        if header.evlrs:
            writer.write_evlrs(header.evlrs)


def write(source: Path, target: Path, ground: np.ndarray) -> None:
    """``ground`` has an entry for each point of the scan that ``read`` gives."""
    with laspy.open(source) as reader, laspy.open(target, "w", header=reader.header) as writer:
        for points in reader.chunk_iterator(CHUNK):
            classes, usable = np.array(points.classification), _is_usable(points)
            own, ground = np.split(ground, [usable.sum()])
            new = np.where(own, GROUND, UNCLASSIFIED)
            classes[usable] = np.where(classes[usable] > GROUND, classes[usable], new)
            points.classification = classes
            writer.write_points(points)
        if reader.header.evlrs:
            writer.write_evlrs(reader.header.evlrs)


def _check_length(path: Path, header: laspy.LasHeader) -> None:
    """laspy reads as much as the header counts, whether the file has less or more."""
    end, size = header.offset_to_point_data, path.stat().st_size
    if not header.are_points_compressed:
        end += header.point_count * header.point_format.size
    record = header.start_of_first_evlr if header.number_of_evlrs else 0
    following = min(filter(None, (record, header.start_of_waveform_data_packet_record, size)))
    has_more = not header.are_points_compressed and following - end >= header.point_format.size
    with path.open("rb") as file:
        for _ in range(header.number_of_evlrs):
            if end <= size:
                file.seek(record + 20)  # where the 60 bytes of its header give its length
                end = record = record + 60 + int.from_bytes(file.read(8), "little")
    if size < end:
        raise FileError(f"{path} is truncated: it has {size} bytes of at least {end}")
    if has_more or (header.are_points_compressed and _has_more_compressed(path, header)):
        raise FileError(
            f"{path} holds more points than the {header.point_count} that its header counts; "
            "repair the header first"
        )


def _has_more_compressed(path: Path, header: laspy.LasHeader) -> bool:
    """LAZ is a series of chunks. Its table has their bytes, but not the last one's count."""
    coding = lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data)
    with path.open("rb") as file:
        file.seek(header.offset_to_point_data)
        *others, (count, size) = lazrs.read_chunk_table(file, coding) or [(0, 0)]
        file.seek(header.offset_to_point_data + 8 + sum(size for _, size in others))
        last = file.read(size)
    counted = header.point_count - sum(count for count, _ in others)
    if coding.uses_variable_size_chunks() or counted <= 0 or counted >= count:
        return counted < count and size > header.point_format.size
    if header.point_format.id >= 6:  # Here the count follows the chunk's first point.
        return int.from_bytes(last[header.point_format.size :][:4], "little") > counted
    with laspy.open(path) as reader:  # The coding is unique, so fewer points take fewer bytes.
        reader.seek(header.point_count - counted)
        points = reader.read_points(counted).array.tobytes()
    again = io.BytesIO(lazrs.compress_points(coding, points, False))
    return lazrs.read_chunk_table(again, coding)[0][1] < size
