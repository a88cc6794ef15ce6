"""Fragments that are cut on the device, against those of a small dataset in Pointcept's shape."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.compat.test_pointcept_transforms import scene, transform
from torch_pointattn.compat.pointcept import _known
from torch_pointattn.compat.pointcept._fragments import Fragments, cut_on_device
from torch_pointattn.compat.pointcept._recognition import fingerprint
from torch_pointattn.compat.pointcept._takeover import UnservedError


class ToTensor:
    def __call__(self, x):
        if isinstance(x, dict):
            return {key: self(value) for key, value in x.items()}
        if isinstance(x, np.ndarray):
            return torch.from_numpy(x.astype("f4" if x.dtype.kind == "f" else "i8"))
        return x


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for step in self.transforms:
            sample = step(sample)
        return sample


class DefaultDataset:
    def __init__(self, apply_z=False, edit=dict):
        extras = dict.fromkeys(("return_inverse", "return_min_coord", "return_displacement"), False)
        grid = dict(grid_size=0.1, mode="test", return_grid_coord=True)
        keys = dict(keys=("coord", "grid_coord", "index", "name"), offset_keys=dict(offset="coord"))
        shifts = [] if apply_z is None else [transform("CenterShift", apply_z=apply_z)]
        collect = transform("Collect", **keys, kwargs=dict(feat_keys=("color", "normal")))
        self.test_voxelize, self.test_crop = transform("GridSample", **grid, **extras), None
        self.post_transform, self.edit = Compose([*shifts, ToTensor(), collect]), edit

    def get_data(self, idx):
        return self.edit(scene(300 + idx))

    def prepare_test_data(self, idx):
        parts = (part for i in (idx, 99) for part in self.test_voxelize(self.get_data(i)))
        return dict(fragment_list=[*map(self.post_transform, parts)])

    def __getitem__(self, idx):
        return self.prepare_test_data(idx)


@pytest.fixture(autouse=True)
def known(monkeypatch):
    kinds = ToTensor, Compose, DefaultDataset
    monkeypatch.setattr(_known, "FINGERPRINTS", {x.__name__: fingerprint(x) for x in kinds})


def served(dataset):
    cut_on_device(SimpleNamespace(test_loader=SimpleNamespace(dataset=dataset)))
    return dataset


def assert_same_fragments(actual, expected):
    assert len(actual) == len(expected) > 2
    for i, part in enumerate(expected):
        (own,) = actual[i : i + 1]
        assert own.pop("name") == part.pop("name")
        assert_close(own, part, rtol=0, atol=0, check_device=False)


EDITS = {
    "float64": dict,
    "float32": lambda x: x | dict(coord=x["coord"].astype("f4")),
    "wide": lambda x: x | dict(coord=np.vstack([x["coord"][1:], [[5000, 0, 0]]])),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("apply_z", [None, False, True])
def test_fragments_are_the_datasets_own(apply_z, edit, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    fragments = served(DefaultDataset(apply_z, EDITS[edit]))[0]["fragment_list"]
    assert isinstance(fragments, Fragments) and fragments[-1]["feat"].device.type == device
    expected = DefaultDataset(apply_z, EDITS[edit])[0]["fragment_list"]
    assert_same_fragments(pickle.loads(pickle.dumps(fragments)), expected)


def test_an_unusual_scene_is_cut_by_the_dataset():
    def longer(sample):
        return sample | dict(segment=np.arange(999))

    fragments = served(DefaultDataset(edit=longer))[0]["fragment_list"]
    assert type(fragments) is list
    assert_same_fragments(fragments, DefaultDataset(edit=longer)[0]["fragment_list"])


class Mine(DefaultDataset):
    def prepare_test_data(self, idx):
        return super().prepare_test_data(idx + 1)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda x: setattr(x, "test_crop", print), "plain GridSample"),
        (lambda x: setattr(x.test_voxelize, "return_inverse", True), "plain GridSample"),
        (lambda x: x.post_transform.transforms.insert(1, dict), "post_transform"),
        (lambda x: x.post_transform.transforms.append(dict), "post_transform"),
    ],
)
def test_edits_before_and_after_the_tester_is_built(edit, reason):
    before, after = DefaultDataset(), served(DefaultDataset())
    edit(before), edit(after)
    with pytest.raises(UnservedError, match=reason):
        served(before)
    assert type(after[0]["fragment_list"]) is list


def test_a_subclass_is_served_unless_it_makes_fragments():
    subclass = type("Rooms", (DefaultDataset,), {"get_data": lambda self, idx: scene(50)})
    assert isinstance(
        pickle.loads(pickle.dumps(served(DefaultDataset())))[0]["fragment_list"], Fragments
    )
    assert isinstance(served(subclass())[0]["fragment_list"], Fragments)
    with pytest.raises(UnservedError, match="other code"):
        served(Mine())
