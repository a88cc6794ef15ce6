"""Export a module to ONNX, and run the file as the module is called."""

import pytest
import torch

import torch_pointattn as pa
from torch_pointattn._torch_internals import tree_leaves

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime", "1.30")
pytest.importorskip("onnxscript")


def exported(module, path, *args, **kwargs):
    """Return a function of the example's tensors, once the file has passed ONNX's full check."""
    assert pa.onnx.export(module, args, path, example_kwargs=kwargs) == path
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [x.domain for x in model.opset_import] == [""] and not model.functions
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 4, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*args, **kwargs):
        tensors = [x.cpu().numpy() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        results = session.run(None, dict(zip(run.inputs, tensors, strict=True)))
        return dict(zip(run.outputs, map(torch.from_numpy, results), strict=True))

    run.inputs = [x.name for x in session.get_inputs()]
    run.outputs = [x.name for x in session.get_outputs()]
    return run


@torch.no_grad()
def assert_like_eager(run, module, *args, **kwargs):
    """Integers are equal, and floats within 1e-4 of their tensor's largest magnitude."""
    expected = [x.cpu() for x in tree_leaves(module(*args, **kwargs)) if x is not None]
    for (name, found), wanted in zip(run(*args, **kwargs).items(), expected, strict=True):
        is_inexact = wanted.is_floating_point() and wanted.numel() > 0
        bound = 1e-4 * float(wanted.nan_to_num(0, 0, 0).abs().max()) if is_inexact else 0
        torch.testing.assert_close(
            found,
            wanted,
            atol=bound,
            rtol=0,
            equal_nan=True,
            msg=lambda x, name=name: f"{name}: {x}",
        )
