"""What users stored with release 0.1.0 still opens, and gives the results that it gave then.

That release wrote the files under PyTorch 2.10. They are never made anew.
"""

import shutil

import pytest
import torch

import torch_pointattn as pa
from examples import blocks, command, train
from examples.scenes import generate
from torch_pointattn.testing.suite.process import ROOT

FOLDER = ROOT / "tests/data/release_0_1_0"


def load(name, device="cpu"):
    return torch.load(FOLDER / name, map_location=device, weights_only=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_state_dict_of_each_layer(device):
    for case in load("layers.pt", device):
        layer = getattr(pa.nn, case["layer"])(*case["args"], **case["kwargs"]).to(device)
        layer.load_state_dict(case["state"])
        assert list(layer.state_dict()) == list(case["state"])
        assert_same(layer(*case["inputs"], **case["keywords"]), case["output"])


def test_graphs_and_windows(device):
    for case in load("structures.pt", device):
        *features, structure = case["args"]
        function = getattr(pa, case["function"])
        assert_same(function(*features, structure.to(device), **case["kwargs"]), case["output"])


def test_exported_program_of_every_operator():
    program = torch.export.load(FOLDER / "program.pt2")
    assert_same(program.module()(*program.example_inputs[0]), load("program_output.pt"))


@pytest.mark.parametrize(
    "released", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda x: x.split("(")[0]
)
def test_schema_gains_only_trailing_defaults(released):
    old = torch._C.parse_schema(released)
    new = getattr(torch.ops.torch_pointattn, old.name.partition("::")[2]).default._schema
    assert new.is_backward_compatible_with(old)


def test_checkpoint_of_the_example_classifies(device):
    network, stored = command.load_network(FOLDER / "ground.pt", device), load("ground_output.pt")
    logits = blocks.predict(network, stored["xyz"], device, "")
    torch.testing.assert_close(logits, stored["logits"], atol=1e-3, rtol=0)


def test_checkpoint_of_the_example_trains_on(tmp_path):
    scenes, path = [generate(0, 20), generate(1, 33)], shutil.copy(FOLDER / "ground.pt", tmp_path)
    state = command.read_checkpoint(tmp_path / "ground.pt")
    assert_same(
        train.train(scenes, tmp_path / "ground.pt", "cpu", 40).state_dict(), state["network"]
    )
    state["run"]["steps"] = 41
    torch.save(state, path)
    train.train(scenes, tmp_path / "ground.pt", "cpu", 41)
    assert command.read_checkpoint(tmp_path / "ground.pt")["optimizer"]["state"][0]["step"] == 41
