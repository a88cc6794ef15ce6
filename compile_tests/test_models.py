"""Whole models, each as one graph from raw points or voxels."""

import copy
import logging

import pytest
import torch

import torch_pointattn as pa
from tests.helpers.models import (
    VECTOR_MODELS,
    random_model,
    run,
    small_ptv3,
    step_of,
    takes_voxels,
    vector_model,
    voxel_batch,
)
from tests.helpers.samples import assert_matches

pytestmark = pytest.mark.usefixtures("fresh_compiler")

SHALLOW = dict(enc_depths=(0, 1, 1), dec_depths=(1, 0))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param("PT-v3m1", "inductor", marks=pytest.mark.slow),
        *[(name, "aot_eager") for name in ("LitePT-v1", "v1", "v2")],
    ],
)
def test_training_is_one_graph_for_every_size(name, backend, device):
    model = (vector_model(name, 2) if name in VECTOR_MODELS else small_ptv3(name, **SHALLOW)).to(
        device
    )
    plain = copy.deepcopy(model)
    function = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for stance, sizes in (
        ("default", (90, 0, 50, 7, 30, 20, 2)),
        ("fail_on_recompile", (300, 211)),
        ("fail_on_recompile", (9, 2, 1)),
    ):
        with torch.compiler.set_stance(stance):
            assert_matches(
                step_of(function, model, sizes), step_of(plain, plain, sizes), torch.float32
            )


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # as Inductor is first imported
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo raises it, and hides it again.
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["PT-v3m3", "StratifiedUNet"])
def test_plain_compile_keeps_the_network_whole_and_gives_no_warning(name, device, caplog):
    def count(graph, _):
        graphs.append(graph)
        return graph

    model, graphs = random_model(name, device, **SHALLOW), []
    logging.getLogger("torch._dynamo").addHandler(caplog.handler)
    with torch.autocast(device, torch.bfloat16):
        results = step_of(torch.compile(model, backend=count), model, (90, 50))
    assert all(x.isfinite().all() for x in results)
    assert sum("_attention" in graph.code for graph in graphs) == 1
    # PyTorch 2.10 also hands over the records of its trace, which no user sees.
    assert [x.getMessage() for x in caplog.records if x.name != "torch.__trace"] == []


class Upcast(torch.nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, feat, xyz, ptr, voxels):
        first, second, third = self.backbone.levels(feat, xyz, ptr, voxels=voxels)
        return third.feat[third.cluster][second.cluster] + first.feat + first.xyz.sum()


def tiny_ptv3(name="PT-v3m1", **changes):
    return small_ptv3(name, **dict(enc_depths=(0, 1, 0), dec_depths=(0, 0)) | changes)


def checkpointed(model, kind):
    pa.nn.checkpoint_activations(model, kind)
    return model


def with_hooks(model):
    for layer in model.modules():
        if isinstance(layer, (torch.nn.ReLU, torch.nn.GELU, pa.nn.PatchAttention)):
            layer.register_forward_hook(lambda _, __, out: 2 * out)
    return model


# Each makes a model, and comes with further arguments of its calls.
USES = {
    "levels": (lambda: Upcast(tiny_ptv3(enc_mode=True)), {}),
    "Classifier": (lambda: pa.models.Classifier(tiny_ptv3(enc_mode=True), 3), {}),
    "PDNorm": (
        lambda: tiny_ptv3(pdnorm_bn=True, pdnorm_ln=True, pdnorm_conditions=["a"]),
        dict(condition="a"),
    ),
    "as released": (lambda: tiny_ptv3("PT-v3m1-v1.5.1", enc_depths=(0, 2, 0)), {}),
    "checkpointed v2": (lambda: checkpointed(vector_model("v2", 2), pa.models.ptv2.Block), {}),
    "checkpointed v3": (lambda: checkpointed(tiny_ptv3(), pa.models.ptv3.Block), {}),
    "edited v1": (lambda: with_hooks(vector_model("v1", 2)), {}),
    "edited v2": (lambda: with_hooks(vector_model("v2", 2)), {}),
    "edited v3": (lambda: with_hooks(tiny_ptv3("PT-v3m3")), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_other_uses_are_one_graph_too(use, device):
    make, options = USES[use]
    torch.manual_seed(0)
    model = make().to(device, torch.float64)
    plain = copy.deepcopy(model)
    function = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", (90, 0, 50, 7, 30, 20, 2)), ("fail_on_recompile", (60, 41))):
        with torch.compiler.set_stance(stance):
            actual = step_of(function, model, sizes, **options)
        assert_matches(actual, step_of(plain, plain, sizes, **options), torch.float64)


@pytest.mark.slow
def test_an_edit_after_compiling_counts(device):
    model, batch = tiny_ptv3().to(device).eval(), voxel_batch(60, 41, device=device)
    function, block = torch.compile(model, fullgraph=True, backend="eager"), model.enc.enc1.block0
    for edit in (
        lambda: None,
        lambda: setattr(block.mlp[0], "act", torch.nn.Tanh()),
        lambda: setattr(block.norm1[0], "eps", 3.0),
    ):
        edit()
        with torch.no_grad():
            actual = function(*batch[:3], voxels=batch[3])
            assert_matches([actual], [run(model, *batch)], torch.float32)


EXPORTED = {
    "only the Z curve": (lambda: tiny_ptv3(order="z"), {}),
    "one block and four curves": (lambda: tiny_ptv3(order=pa.nn.CURVES), {}),
    **{
        use: USES[use] for use in ("levels", "Classifier", "PDNorm", "checkpointed v2", "edited v3")
    },
    "LitePT": (lambda: tiny_ptv3("LitePT-v1"), {}),
    "v1": (lambda: vector_model("v1", 2), {}),
}


@pytest.mark.parametrize(
    "use", [pytest.param(use, marks=[pytest.mark.slow] * (i > 0)) for i, use in enumerate(EXPORTED)]
)
@torch.no_grad()
def test_a_saved_export_opens_and_serves_other_sizes(use, device, tmp_path):
    def inputs(*sizes):
        *args, voxels = voxel_batch(*sizes, device=device)
        return tuple(args), options | ({"voxels": voxels} if takes_voxels(model) else {})

    make, options = EXPORTED[use]
    model = make().to(device).eval()
    args, kwargs = inputs(90, 50, 7)
    varying = {0: torch.export.Dim.DYNAMIC}
    sizes = torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, (*args, *kwargs.values())):
        sizes[tensor] = varying
    program = torch.export.export(model, args, kwargs, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    args, kwargs = inputs(200, 0, 21, 5)
    actual = torch.export.load(tmp_path / "model.pt2").module()(*args, **kwargs)
    assert_matches([actual], [model(*args, **kwargs)], torch.float32)


@pytest.mark.slow
def test_a_model_finds_its_voxels_in_one_graph(device):
    model = tiny_ptv3("PT-v3m2").to(device)
    model.grid_size = 0.1
    function = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for is_training in (False, True):
        inputs = voxel_batch(90, 50, 7, device=device)[:3]
        model.train(is_training)
        assert_matches([function(*inputs)], [model(*inputs)], torch.float32)


@pytest.mark.parametrize("name", ["PT-v3m1", "v1", "v2"])
def test_compiled_replay(name, cuda):
    model = (
        vector_model(name, 2, drop_path=0.3).to(cuda)
        if name in VECTOR_MODELS
        else random_model(name, cuda, **SHALLOW)
    )
    plain, replayed = copy.deepcopy(model), pa.models.Replayed(model, compiled=True)
    for stance, sizes in (("default", (300, 90)), ("fail_on_recompile", (9000, 5, 40))):
        with torch.compiler.set_stance(stance):
            actual = step_of(replayed, model, sizes)
        assert_matches(actual, step_of(plain, plain, sizes), torch.float32)


@pytest.mark.slow
def test_point_transformer_v2_runs_from_a_package(device, tmp_path):
    model = vector_model("v2", 2).to(device).eval()
    path = pa.aoti.package(model, voxel_batch(90, 50, 7, device=device)[:3], tmp_path / "model.pt2")
    for sizes in ((300, 0, 21, 5), (3,), (0,)):
        inputs = voxel_batch(*sizes, device=device)[:3]
        assert_matches([pa.aoti.load(path)(*inputs)], [model(*inputs)], torch.float32)
