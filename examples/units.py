"""The units of a LAS file's coordinates, from its WKT or its GeoTIFF keys."""

import re
from pathlib import Path

import laspy
import numpy as np
import pyproj

from examples.paths import FileError

# GeoTIFF's keys. laspy reads only the horizontal system from them, and none of the units.
MODEL, PROJECTION, LINEAR_UNIT, UNIT_SIZE = 1024, 3072, 3076, 3077
VERTICAL_SYSTEM, VERTICAL_UNIT = 4096, 4099
PROJECTED, GEOGRAPHIC, GEOCENTRIC, USER_DEFINED = 1, 2, 3, 32767


def metres_per_unit(path: Path, header: laspy.LasHeader) -> np.ndarray:
    """Return the factors of x, y and z. Heights without a unit of their own share that of x."""
    records = [*header.vlrs, *(header.evlrs or [])]
    keys, wkt = _geo_keys(records), next((r.string for r in records if hasattr(r, "string")), "")
    try:
        system = header.parse_crs()
    except pyproj.exceptions.CRSError:
        if re.search("unit|ft|foot|feet", wkt, re.I) or (keys and LINEAR_UNIT not in keys):
            raise FileError(f"{path} has a coordinate system whose units cannot be read") from None
        system, wkt = None, ""  # Either it names no unit, or the keys do.
    if not wkt and (keys.get(MODEL) == PROJECTED or PROJECTION in keys):
        if system is not None and not system.is_projected:
            system = None  # It is only the base of a projection that has no code.
        if system is None and LINEAR_UNIT not in keys:
            raise FileError(f"{path} has a projection that does not state its unit")
    if (system and system.is_geocentric) or (not wkt and keys.get(MODEL) == GEOCENTRIC):
        raise FileError(f"{path} is geocentric, so z is no height; project it, such as to UTM")
    if (system and system.is_geographic) or (not wkt and keys.get(MODEL) == GEOGRAPHIC):
        unit = system.axis_info[0].unit_name if system else "degree"
        raise FileError(f"{path} has x and y in {unit}s; project it, such as to UTM")

    across, up = _factors(system)
    if LINEAR_UNIT in keys and not wkt:
        across = _unit(path, keys[LINEAR_UNIT], keys.get(UNIT_SIZE))
    if up is None and VERTICAL_UNIT in keys:
        up = _unit(path, keys[VERTICAL_UNIT], None)
    if up is None and str(keys.get(VERTICAL_SYSTEM)) in pyproj.get_codes("EPSG", "VERTICAL_CRS"):
        up = _factors(pyproj.CRS.from_epsg(int(keys[VERTICAL_SYSTEM])))[1]
    across = across or 1.0
    return np.array([across, across, up or across])


def _geo_keys(records: list[laspy.VLR]) -> dict[int, float]:
    """Return the keys that are set. A key holds a code, or the place of a float."""
    floats = [x.value for record in records for x in getattr(record, "doubles", [])]
    keys = [key for record in records for key in getattr(record, "geo_keys", [])]
    codes = {k.id: k.value_offset for k in keys if k.tiff_tag_location == 0 and k.value_offset}
    return codes | {k.id: floats[k.value_offset] for k in keys if k.id == UNIT_SIZE}


def _factors(system: pyproj.CRS | None) -> tuple[float | None, float | None]:
    """Return those of the horizontal and vertical axes, if there are any. Depths are negated."""
    across = up = None
    for axis in system.axis_info if system else []:
        if axis.direction in ("up", "down"):
            up = axis.unit_conversion_factor * (1 if axis.direction == "up" else -1)
        else:
            across = axis.unit_conversion_factor
    return across, up


def _unit(path: Path, code: float, size: float | None) -> float:
    if code == USER_DEFINED and size:
        return size
    for unit in pyproj.database.get_units_map("EPSG", "linear", allow_deprecated=True).values():
        if unit.code == str(code):
            return unit.conv_factor
    raise FileError(f"{path} has coordinates in the unit {code}, which is no known length")
