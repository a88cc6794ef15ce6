"""The fragments of a test scene, cut on the GPU as Pointcept's tester asks for them.

The tester's single worker would make a hundred fragments of a scene, a gigabyte in all, and pass
them on through shared and then pinned memory. Here it passes on each augmented scene once, with its
points sorted by voxel. The random draws and the fragments stay the same.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pointattn.compat.pointcept._arrays import keys_of_rows
from torch_pointattn.compat.pointcept._recognition import is_known
from torch_pointattn.compat.pointcept._takeover import UnservedError
from torch_pointattn.compat.pointcept._transforms import CenterShift, Collect, GridSample, Sample


def _narrowed(integers: Any) -> Tensor:
    bound = max(int(integers.max(initial=0)), -int(integers.min(initial=0)))
    dtype = np.int16 if bound < 2**15 else np.int32 if bound < 2**31 else np.int64
    return torch.from_numpy(integers.astype(dtype))


class _Scene:
    """An augmented scene. Fragment i has point i of each voxel, counted round."""

    def __init__(self, sample: Sample, sampler: Any, to_tensor: Any) -> None:
        voxels, _, order, starts, counts = sampler.sorted_by_voxel(sample["coord"])
        self.length = int(counts.max())
        self.runs = [_narrowed(x) for x in (order, starts, counts)]
        keys = keys_of_rows(sample)
        self.others = {key: x for key, x in sample.items() if key not in keys}
        arrays = {key: sample[key] for key in keys}
        if sampler.return_grid_coord:
            arrays["grid_coord"] = voxels
        # Points are centred before they are cast, and integers are widened on the device.
        self.rows = {"coord": torch.from_numpy(arrays.pop("coord"))}
        for key, x in arrays.items():
            self.rows[key] = _narrowed(x) if x.dtype.kind == "i" else to_tensor(x)

    def to(self, device: str) -> "_Scene":
        def widened(x: Tensor) -> Tensor:
            x = x.to(device)
            return x.long() if x.dtype in (torch.int16, torch.int32) else x

        moved = copy.copy(self)
        moved.runs = [*map(widened, self.runs)]
        moved.rows = {key: widened(x) for key, x in self.rows.items()}
        return moved

    def fragment(self, number: int) -> Sample:
        order, starts, counts = self.runs
        index = order[starts + number % counts]
        return self.others | {key: x[index] for key, x in self.rows.items()} | {"index": index}


class Fragments:
    """Stands for the list of fragments. It is no ``Sequence``, since a loader would go through one.

    Args:
        scenes: one for each augmentation.
        steps: the transforms of a fragment. Only the first may be a ``CenterShift``.
    """

    def __init__(self, scenes: list[_Scene], steps: list[Any]) -> None:
        self._places = [(scene, i) for scene in scenes for i in range(scene.length)]
        self._steps = steps
        self._latest: Any = None, None  # a scene, and its copy on the device

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return [self[i] for i in range(len(self))[place]]
        scene, number = self._places[place]
        if self._latest[0] is not scene:
            self._latest = scene, scene.to("cuda" if torch.cuda.is_available() else "cpu")
        sample, steps = self._latest[1].fragment(number), self._steps
        xyz = sample["coord"]
        if isinstance(steps[0], CenterShift):
            low, high = xyz.T.contiguous().aminmax(dim=1)
            centre = (low + high) / 2
            centre[2:] = low[2:] if vars(steps[0])["apply_z"] else 0
            xyz, steps = xyz - centre, steps[1:]
        sample["coord"] = xyz.float()
        for step in steps:
            sample = step(sample)
        return sample


def _obstacle(dataset: Any) -> str | None:
    """Return why the dataset must make its fragments itself, if it must."""
    home = next((x for x in type(dataset).__mro__ if x.__name__ == "DefaultDataset"), None)
    methods = "__getitem__", "prepare_test_data"
    if (
        home is None
        or not is_known(home)
        or any(getattr(type(dataset), x) is not vars(home)[x] for x in methods)
    ):
        return "its dataset has other code for making fragments"
    sampler: Any = getattr(dataset, "test_voxelize", None)
    if not (isinstance(sampler, GridSample) and sampler.is_plain_test()) or dataset.test_crop:
        return "its fragments are not those of a plain GridSample"
    steps = dataset.post_transform.transforms if is_known(type(dataset.post_transform)) else []
    steps = steps[1:] if steps and isinstance(steps[0], CenterShift) else steps
    if (
        [type(x).__name__ for x in steps[:-1]] != [*["Update"] * (len(steps) - 2), "ToTensor"]
        or not all(is_known(type(x)) for x in steps[:-1])
        or not isinstance(steps[-1], Collect)
        or "offset" in vars(steps[-1])["keys"]
    ):
        return "its post_transform is not among the stock ones"
    return None


def _has_arrays_for_rows(sample: Sample) -> bool:
    """An index out of range must fail in NumPy, and not on the GPU."""
    keys, count = keys_of_rows(sample), len(sample["coord"])
    return "coord" in keys and all(
        type(x) is np.ndarray and x.shape[:1] == (count,) for x in map(sample.get, keys)
    )


def _prepare_test_data(dataset: Any, idx: int) -> Sample:
    """Let Pointcept's method do all but the cutting, and what comes after that."""
    if _obstacle(dataset):
        return type(dataset).prepare_test_data(dataset, idx)
    uncut = copy.copy(dataset)
    uncut.get_data = dataset.get_data
    uncut.test_voxelize, uncut.post_transform = lambda x: [x], lambda x: x
    result = type(dataset).prepare_test_data(uncut, idx)
    samples, sampler = result["fragment_list"], dataset.test_voxelize
    if all(sampler.serves(x) and _has_arrays_for_rows(x) for x in samples):
        steps = dataset.post_transform.transforms
        fragments: Any = Fragments([_Scene(x, sampler, steps[-2]) for x in samples], steps)
    else:
        fragments = [dataset.post_transform(x) for sample in samples for x in sampler(sample)]
    return result | {"fragment_list": fragments}


def cut_on_device(tester: Any) -> None:
    """Let the dataset that an unedited ``SemSegTester`` has just built give it ``Fragments``."""
    if obstacle := _obstacle(dataset := tester.test_loader.dataset):
        raise UnservedError(obstacle)
    vars(dataset).setdefault("prepare_test_data", partial(_prepare_test_data, dataset))
