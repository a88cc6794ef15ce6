"""The demo end to end, and its package in a C++ program."""

import re
import subprocess
import sys

import torch
from PIL import Image

from examples.command import load_network
from examples.scenes import generate
from tests.process import ROOT, run_python
from torch_pointattn._libraries import CPU_LIBRARY


def test_learns_exports_and_runs_without_python(device, tmp_path):
    options = "--device", device, "--steps", 80, "--output", tmp_path
    result = run_python("-m", "examples.demo", *options)
    assert result.returncode == 0, result.stderr
    accuracy, baseline = re.search(r"accuracy: (.*)%;.*: (.*)%", result.stdout).groups()
    assert float(accuracy) > 95 > float(baseline) + 10
    assert float(re.search(r"and eager: (.*)", result.stdout)[1]) < 1e-3
    assert len(Image.open(tmp_path / "ground.png").getcolors(1 << 16)) > 20

    program = tmp_path / "run_package"
    settings = f"PYTHON={sys.executable}", f"OUTPUT={program}"
    subprocess.run(["make", "-C", ROOT / "examples", *settings], check=True)
    assert "libpython" not in subprocess.check_output(["ldd", program], text=True)

    def run(text):
        command = program, tmp_path / "ground.pt2", CPU_LIBRARY.parent
        return subprocess.run(command, input=text, capture_output=True, text=True)

    network = load_network(tmp_path / "ground.pt", device)
    for points in (1, 2, 1500):
        survey = generate(7, 40).xyz[:points].double() + torch.tensor([5e5, 5.4e6, 300])
        result = run("".join("{} {} {}\n".format(*row) for row in survey.tolist()))
        assert result.returncode == 0, result.stderr
        xyz, ptr = (survey - survey.mean(0)).float(), torch.tensor([0, points])
        actual = torch.tensor([float(line) for line in result.stdout.split()])
        expected = network(xyz.to(device), ptr.to(device)).cpu()
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert run("1 2\n").stderr == "error: the input must be lines of three numbers, x y z\n"
