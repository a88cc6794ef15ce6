"""torch.export with dynamic sizes, and AOTInductor."""

import io

import torch

from compile_tests.programs import OTHER, AllCalls, Call, each_operator, export
from tests.process import run_python
from tests.samples import assert_matches

RUN_PACKAGE = """
import sys
import torch
import torch._inductor.codecache  # PyTorch 2.10 fails to load a package without it
import torch_pointattn

package, inputs, outputs = sys.argv[1:]
torch.save(torch._inductor.aoti_load_package(package)(torch.load(inputs)), outputs)
"""


@each_operator
def test_saved_program_runs_at_another_size(operator, device):
    call, file = Call(operator), io.BytesIO()
    torch.export.save(export(call, device), file)
    file.seek(0)
    inputs = call.inputs(OTHER, device)
    assert_matches([torch.export.load(file).module()(inputs)], [call(inputs)], torch.float32)


def test_package_runs_in_a_fresh_process_at_another_size(device, tmp_path):
    calls = AllCalls()
    package, inputs, outputs = (tmp_path / name for name in ("all.pt2", "in.pt", "out.pt"))
    torch._inductor.aoti_compile_and_package(export(calls, device), package_path=str(package))
    torch.save(calls.inputs(OTHER, device), inputs)
    result = run_python("-c", RUN_PACKAGE, package, inputs, outputs)
    assert result.returncode == 0, result.stderr
    actual, expected = torch.load(outputs), calls(torch.load(inputs))
    assert actual.keys() == expected.keys()
    assert_matches(list(actual.values()), list(expected.values()), torch.float32)
