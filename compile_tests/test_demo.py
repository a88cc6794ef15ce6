"""The demo, end to end."""

import re

import numpy as np
import pytest

from examples.neighbors import prepare
from examples.network import GroundNet
from examples.scenes import isprs_split
from tests.process import run_python


def test_learns_and_exports(device):
    result = run_python("-m", "examples.demo", "--device", device, "--steps", 80)
    assert result.returncode == 0, result.stderr
    accuracy, baseline = re.search(r"accuracy: (.*)%;.*: (.*)%", result.stdout).groups()
    assert float(accuracy) > 95 > float(baseline) + 10
    assert float(re.search(r"and eager: (.*)", result.stdout)[1]) < 1e-3


def arrays(*names, points=4):
    xyz = np.arange(3 * points).reshape(points, 3) / 8 + [5e5, 5.4e6, 300]
    parts = {"xyz": xyz, "ground": np.arange(points) % 2 == 0}
    return {f"{name}_{key}": value for name in names for key, value in parts.items()}


def test_tiny_survey_keeps_its_precision(tmp_path):
    np.savez(tmp_path / "scan.npz", **arrays("samp11", "samp12"))
    (training,), (held_out,) = isprs_split(tmp_path / "scan.npz")
    assert (training.name, held_out.name) == ("samp11", "samp12")
    assert (training.xyz.diff(dim=0) == 3 / 8).all()
    assert GroundNet()(*prepare(training.xyz)).isfinite().tolist() == [True] * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"PK\x03\x04", "is not a whole .npz file"),
        (arrays("samp11"), "must hold some of samp11"),
        ({"samp11_xyz": np.zeros((4, 3))}, r"samp11_xyz must be \(N, 3\) beside"),
        (arrays("samp11") | {"samp11_xyz": np.full((4, 3), np.nan)}, "must be finite"),
    ],
)
def test_bad_file(tmp_path, content, message):
    path = tmp_path / "scan.npz"
    if isinstance(content, dict):
        np.savez(path, **content)
    elif content:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        isprs_split(path)
