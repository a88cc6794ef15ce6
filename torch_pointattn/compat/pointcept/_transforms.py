"""The transforms that cost a loader its time.

Each draws what Pointcept's draws, in the same order, and so gives its values. Only the two jitters
take their noise from a faster generator. An unusual sample goes to Pointcept's own method.
"""

import copy
import random
from typing import Any

import numpy as np
import torch

from torch_pointattn.compat.pointcept._arrays import (
    blurred,
    bounds,
    displace,
    fnv_hash,
    is_usual,
    nearest,
    normal_noise,
    product,
    rows_of,
    selected,
    shift,
)
from torch_pointattn.compat.pointcept._takeover import Takeover

Sample = dict[str, Any]


class _Transform(Takeover):
    """Subclasses have the names of Pointcept's classes, and read the attributes of those."""

    _array = "coord"  # It must be usual.
    _unserved: tuple[str, ...] = ()  # keys that need Pointcept's own method

    def __call__(self, data_dict: Sample) -> Any:
        if self.serves(data_dict):
            result = self._apply(data_dict, data_dict[self._array])
            return data_dict if result is None else result
        return super().__call__(data_dict)  # type: ignore[misc]

    def serves(self, sample: Sample) -> bool:
        """Tell whether our code runs for this sample."""
        return self._fits(sample) and not any(key in sample for key in self._unserved)

    def _fits(self, sample: Sample) -> bool:
        return is_usual(sample.get(self._array))

    def _apply(self, sample: Sample, array: Any) -> Any:
        """Change the sample, or return another."""
        raise NotImplementedError


class Collect(_Transform):
    def _fits(self: Any, sample: Sample) -> bool:
        """Some versions first write an ``offset`` into the sample, which only this could read."""
        return "coord" in sample and "offset" not in self.keys

    def _apply(self: Any, sample: Sample, array: Any) -> Sample:
        keys = [self.keys] if isinstance(self.keys, str) else self.keys
        result = {key: sample[key] for key in keys}
        result |= {name: torch.tensor([len(sample[x])]) for name, x in self.offset_keys.items()}
        for name, parts in self.kwargs.items():
            result[name.replace("_keys", "")] = torch.cat([sample[x].float() for x in parts], 1)
        return result


class CenterShift(_Transform):
    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        low, high = bounds(xyz)
        centre = (low + high) / 2
        centre[2] = low[2] if self.apply_z else 0
        shift(xyz, -centre)


class RandomDropout(_Transform):
    _unserved = ("sampled_index",)

    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        if random.random() < self.dropout_application_ratio:
            count = int(len(xyz) * (1 - self.dropout_ratio))
            sample.update(selected(sample, np.random.choice(len(xyz), count, replace=False)))


class RandomRotate(_Transform):
    def _fits(self: Any, sample: Sample) -> bool:
        return is_usual(sample.get("coord")) and self.axis in ("x", "y", "z")

    def _half_turns(self: Any) -> float:
        return np.random.uniform(self.angle[0], self.angle[1])

    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        if random.random() > self.p:
            return
        angle, matrix = self._half_turns() * np.pi, np.eye(3)
        u, v = (("xyz".index(self.axis) + i) % 3 for i in (1, 2))
        matrix[u, u] = matrix[v, v] = np.cos(angle)
        matrix[u, v], matrix[v, u] = np.sin(angle), -np.sin(angle)
        centre = np.add(*bounds(xyz)) / 2 if self.center is None else np.asarray(self.center)
        if centre.any():
            shift(xyz, -centre)
        sample["coord"] = product(xyz, matrix)
        if centre.any():
            shift(sample["coord"], centre)
        if "normal" in sample:
            sample["normal"] = product(sample["normal"], matrix)


class RandomRotateTargetAngle(RandomRotate):
    def _half_turns(self: Any) -> float:
        return np.random.choice(self.angle)


class RandomJitter(_Transform):
    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        noise = normal_noise(len(xyz), self.sigma)
        xyz += noise.clip(-self.clip, self.clip, out=noise)


class ElasticDistortion(_Transform):
    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        if self.distortion_params is None or random.random() >= 0.95:
            return
        for cell, strength in self.distortion_params:
            low, high = bounds(xyz)
            nodes = ((high - low) // cell).astype(int) + 3
            field = blurred(np.random.randn(*nodes, 3).astype(np.float32)) * strength
            start, stop = low - cell, low + cell * (nodes - 2)
            displace(xyz, field, start, (stop - start) / (nodes - 1))


class ChromaticAutoContrast(_Transform):
    _array = "color"

    def _apply(self: Any, sample: Sample, color: Any) -> None:
        if np.random.rand() >= self.p:
            return
        lows, highs = bounds(color)
        if not (highs > lows).any():
            return
        blend = np.random.rand() if self.blend_factor is None else self.blend_factor
        for column, low, span in zip(color.T, lows, highs - lows, strict=True):
            stretched = (column - low) * (color.dtype.type(255) / span if span > 0 else 1)
            column[:] = (1 - blend) * column + blend * stretched


class ChromaticTranslation(_Transform):
    _array = "color"

    def _apply(self: Any, sample: Sample, color: Any) -> None:
        if np.random.rand() < self.p:
            shift(color, (np.random.rand(3) - 0.5) * 255 * 2 * self.ratio)
            color.clip(0, 255, out=color)


class ChromaticJitter(_Transform):
    _array = "color"

    def _apply(self: Any, sample: Sample, color: Any) -> None:
        if np.random.rand() < self.p:
            color += normal_noise(len(color), 255 * self.std)
            color.clip(0, 255, out=color)


class GridSample(_Transform):
    """Pointcept orders voxels by a hash. Sorting by the same one gives the same rows."""

    _unserved = ("frame_pcd_offset",)

    def _fits(self: Any, sample: Sample) -> bool:
        return is_usual(sample.get("coord")) and not self.return_displacement

    def is_plain_test(self: Any) -> bool:
        """Tell whether it makes test fragments, and adds no more to them than their voxels."""
        extras = self.return_inverse or self.return_min_coord or self.return_displacement
        return self.mode == "test" and not extras

    def sorted_by_voxel(self: Any, xyz: Any) -> tuple[Any, ...]:
        """Return the voxels, their origin, the points' order, and its runs' starts and lengths."""
        voxels = xyz / np.array(self.grid_size)
        voxels = np.floor(voxels, out=voxels).astype(np.int64)
        lowest = bounds(voxels)[0]
        shift(voxels, -lowest)
        keys = fnv_hash(voxels) if self.hash is self.fnv_hash_vec else self.hash(voxels)
        order = np.argsort(keys)
        keys = keys.take(order)
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        return voxels, lowest, order, starts, np.diff(starts, append=len(keys))

    def _apply(self: Any, sample: Sample, xyz: Any) -> Any:
        voxels, lowest, order, starts, counts = self.sorted_by_voxel(xyz)
        extras: Sample = {}
        if self.return_inverse:
            extras["inverse"] = np.empty_like(order)
            extras["inverse"][order] = np.arange(len(counts)).repeat(counts)
        if self.return_min_coord:
            extras["min_coord"] = (lowest * np.array(self.grid_size))[None]

        def thinned(target: Sample, index: Any) -> Sample:
            target.update(selected(sample, index))
            target.update({key: x.copy() for key, x in extras.items()})
            listed = target["index_valid_keys"] = copy.copy(sample["index_valid_keys"])
            if self.return_grid_coord:
                target["grid_coord"] = rows_of(voxels, index)
                if "grid_coord" not in listed:
                    target["index_valid_keys"] = [*listed, "grid_coord"]
            return target

        if self.mode == "test":
            picks = (order.take(starts + i % counts) for i in range(counts.max()))
            return [thinned(dict(sample), index) | {"index": index} for index in picks]
        index = order.take(starts + np.random.randint(0, counts.max(), len(counts)) % counts)
        if "sampled_index" in sample:  # These labelled points must stay.
            labelled = np.zeros(len(xyz), bool)
            labelled[sample["sampled_index"]] = True
            index = np.union1d(index, np.flatnonzero(labelled))
            sample["sampled_index"] = np.flatnonzero(labelled[index])
        return thinned(sample, index)


class SphereCrop(_Transform):
    def _fits(self: Any, sample: Sample) -> bool:
        return is_usual(sample.get("coord")) and self.mode in ("random", "center")

    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        count = self.point_max if self.sample_rate is None else int(self.sample_rate * len(xyz))
        if len(xyz) > count:
            centre = xyz[np.random.randint(len(xyz)) if self.mode == "random" else len(xyz) // 2]
            sample.update(selected(sample, nearest(xyz, centre, count)))


class RandomColorJitter(Takeover):
    def adjust_hue(self, color: Any, hue_factor: float) -> Any:
        """Turning the hue keeps a colour's lowest and highest channel."""
        if not (
            is_usual(color) and abs(hue_factor) <= 0.5 and 0 <= color.min() <= color.max() <= 255
        ):
            return super().adjust_hue(color, hue_factor)  # type: ignore[misc]
        red, green, blue = channels = np.ascontiguousarray(color.T)
        high = channels.max(0)
        span = high - channels.min(0)
        rise = np.where(high == green, blue - red + 2 * span, red - green + 4 * span)
        sixths = np.where(high == red, green - blue, rise) / np.where(span > 0, span, 1)
        sixths += 6 * hue_factor
        result = np.empty_like(color)
        for column, peak in zip(result.T, (0, 2, 4), strict=True):
            away = sixths - peak
            away = np.abs(away - 6 * np.rint(away / 6))
            column[:] = high - span * (away - 1).clip(0, 1)
        return result


class MultiViewGenerator(_Transform):
    """Views with images, or from single frames, are left to Pointcept's ``__call__``."""

    _unserved = ("correspondence",)

    def get_view(self: Any, point: Sample, center: Any, scale: Any, **options: Any) -> Sample:
        xyz = point["coord"]
        by_frames = options.get("if_frame_selected") and "frame_pcd_offset" in point
        most = min(self.max_size, len(xyz))
        if by_frames or not is_usual(xyz) or min(scale) * most < 1 or self.enc2d_max_size < 1:
            return super().get_view(point, center, scale, **options)  # type: ignore[misc]
        is_whole = options.get("if_enc2d")
        count = self.enc2d_max_size if is_whole else int(np.random.uniform(*scale) * most)
        view = {"index": nearest(xyz, center, count)}
        for key, value in point.items():
            if key in self.static_view_keys or key == "index_valid_keys":
                view[key] = value
            elif key in self.view_keys:
                view[key] = rows_of(value, view["index"])
        return view

    def _fits(self: Any, sample: Sample) -> bool:
        is_plain = not self.shared_global_view and not getattr(self, "if_frame_selected", False)
        is_special = any(x in self.static_view_keys or "offset" in x for x in self.view_keys)
        return is_usual(sample.get("coord")) and is_plain and not is_special

    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        shared, z = self.global_shared_transform(copy.deepcopy(sample)), xyz[:, 2]
        low, high = (z.min() + (z.max() - z.min()) * x for x in self.center_height_scale)
        centre = xyz[np.random.choice(np.flatnonzero((z >= low) & (z <= high)))]
        major = self.get_view(shared, centre, self.global_view_scale)
        views = {"global": [major], "local": []}
        for _ in range(1, self.global_view_num):
            centre = major["coord"][np.random.randint(len(major["coord"]))]
            views["global"].append(self.get_view(shared, centre, self.global_view_scale))
        # Each local view begins at a point of the major one that the others have not covered.
        is_free = np.ones(max(len(xyz), len(shared["coord"])), bool)
        for _ in range(self.local_view_num):
            if not is_free[major["index"]].any():
                is_free[:] = True
            centre = major["coord"][np.random.choice(np.flatnonzero(is_free[major["index"]]))]
            views["local"].append(self.get_view(sample, centre, self.local_view_scale))
            is_free[views["local"][-1]["index"]] = False
        for kind, some in views.items():
            transform = getattr(self, f"{kind}_transform")
            done = [transform({k: x for k, x in view.items() if k != "index"}) for view in some]
            for key in self.view_keys:
                sample[f"{kind}_{key}"] = np.concatenate([view[key] for view in done])
            sample[f"{kind}_offset"] = np.cumsum([len(view["coord"]) for view in done])


class InstanceParser(_Transform):
    """One sort of the points takes the place of a pass over them for each instance."""

    def _fits(self: Any, sample: Sample) -> bool:
        labels = (sample.get(key) for key in ("segment", "instance"))
        are_usual = all(type(x) is np.ndarray and x.ndim == 1 for x in labels)
        return is_usual(sample.get("coord")) and are_usual and self.instance_ignore_index < 0

    def _apply(self: Any, sample: Sample, xyz: Any) -> None:
        segment, instance = sample["segment"], sample["instance"]
        kept = np.flatnonzero(~np.isin(segment, self.segment_ignore_index))
        kept = kept[np.argsort(instance[kept], kind="stable")]
        _, starts, counts = np.unique(instance[kept], return_index=True, return_counts=True)
        instance[:] = self.instance_ignore_index
        instance[kept] = np.arange(len(counts)).repeat(counts)
        members = xyz.take(kept, 0)
        low, high, sums = (x.reduceat(members, starts) for x in (np.minimum, np.maximum, np.add))
        means = np.vstack([sums / counts[:, None], [self.instance_ignore_index] * 3])
        classes = segment[kept[starts], None]
        gaps = np.array([x for x in self.segment_ignore_index if x >= 0])
        classes = classes - (classes > gaps).sum(1, keepdims=True)
        sample["instance_centroid"] = means.take(np.where(instance < 0, -1, instance), 0)
        sample["bbox"] = np.hstack(
            [(high + low) / 2, high - low, 0 * classes, classes], dtype=float
        )


TRANSFORMS: dict[str, type] = {
    kind.__name__: kind
    for kind in (*_Transform.__subclasses__(), RandomRotateTargetAngle, RandomColorJitter)
}
