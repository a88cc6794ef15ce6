"""What users stored with each release still opens, and gives the results that it gave then.

Release 0.1.0 wrote its files under PyTorch 2.10, and 0.2.0 under 2.13. They are never made anew.
Release 0.3.0 keeps the format of 0.2.0, and adds schemas.
"""

import shutil

import pytest
import torch

import torch_pointattn as pa
from examples import blocks, command, train
from examples.scenes import generate
from tests.helpers.process import ROOT

FIRST, SECOND = FOLDERS = [ROOT / f"tests/data/release_0_{minor}_0" for minor in (1, 2)]
SCHEMAS = {x for path in FIRST.parent.glob("*/schemas.txt") for x in path.read_text().splitlines()}

each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda x: x.name)


def load(path, device="cpu"):
    return torch.load(path, map_location=device, weights_only=True)


def model_of(case):
    if case["name"] == "PointTransformerV1":
        return pa.models.PointTransformerV1(**case["config"])
    model = pa.models.from_pointcept(case["name"], case["config"])
    return pa.models.Segmentor(model, 3) if case["keywords"] else model


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_state_dict_of_each_layer(device):
    for case in load(FIRST / "layers.pt", device):
        layer = getattr(pa.nn, case["layer"])(*case["args"], **case["kwargs"]).to(device)
        layer.load_state_dict(case["state"])
        assert list(layer.state_dict()) == list(case["state"])
        assert_same(layer(*case["inputs"], **case["keywords"]), case["output"])


def test_state_dict_and_optimizer_of_each_model(device):
    stored = load(SECOND / "models.pt", device)
    for case in stored["cases"]:
        model = model_of(case).to(device)
        model.load_state_dict(case["state"])
        assert list(model.state_dict()) == list(case["state"])
        assert [name for name, _ in model.named_parameters()] == case["parameters"]
        assert_same(model.eval()(*stored["inputs"], **case["keywords"]), case["output"])

        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.load_state_dict(case["optimizer"])
        model.train()(*stored["inputs"], **case["keywords"]).sum().backward()
        optimizer.step()
        assert {int(state["step"]) for state in optimizer.state.values()} == {3}


def test_state_dict_of_a_replayed_model():
    stored = load(SECOND / "models.pt")
    (case,) = (case for case in stored["cases"] if case["name"] == "PT-v3m1-v1.5.1")
    replayed = pa.models.Replayed(model_of(case)).eval()
    replayed.load_state_dict(stored["replayed"])
    assert_same(replayed(*stored["inputs"], **case["keywords"]), case["output"])


@each_release
def test_structures(folder, device):
    for case in load(folder / "structures.pt", device):
        *features, structure = case["args"]
        function = getattr(pa, case["function"])
        assert_same(function(*features, structure.to(device), **case["kwargs"]), case["output"])


@each_release
def test_exported_program(folder):
    """The first holds every operator, and the second a Point Transformer v3."""
    if folder == SECOND and torch.__version__ < "2.13":
        pytest.skip("PyTorch does not open the programs of its later versions")
    program = torch.export.load(folder / "program.pt2")
    args, kwargs = program.example_inputs
    assert_same(program.module()(*args, **kwargs), load(folder / "program_output.pt"))


@pytest.mark.parametrize("released", sorted(SCHEMAS), ids=lambda x: x.split("(")[0])
def test_schema_gains_only_trailing_defaults(released):
    old = torch._C.parse_schema(released)
    new = getattr(torch.ops.torch_pointattn, old.name.partition("::")[2]).default._schema
    assert new.is_backward_compatible_with(old)


def test_checkpoint_of_the_example_classifies(device):
    network = command.load_network(FIRST / "ground.pt", device)
    stored = load(FIRST / "ground_output.pt")
    logits = blocks.predict(network, stored["xyz"], device, "")
    torch.testing.assert_close(logits, stored["logits"], atol=1e-3, rtol=0)


def test_checkpoint_of_the_example_trains_on(tmp_path):
    scenes, path = [generate(0, 20), generate(1, 33)], shutil.copy(FIRST / "ground.pt", tmp_path)
    state = command.read_checkpoint(tmp_path / "ground.pt")
    assert_same(
        train.train(scenes, tmp_path / "ground.pt", "cpu", 40).state_dict(), state["network"]
    )
    state["run"]["steps"] = 41
    torch.save(state, path)
    train.train(scenes, tmp_path / "ground.pt", "cpu", 41)
    assert command.read_checkpoint(tmp_path / "ground.pt")["optimizer"]["state"][0]["step"] == 41
