"""Padding to a capacity changes no result, and neither does replaying."""

import copy
import gc
import io
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_pointattn as pa
from tests.helpers.models import FAMILY, VECTOR_MODELS, random_model, step_of, voxel_batch
from tests.helpers.samples import assert_matches
from torch_pointattn._torch_internals import tree_leaves
from torch_pointattn.models import Replayed
from torch_pointattn.models._inputs import Inputs
from torch_pointattn.models._vouching import Inspection
from torch_pointattn.nn._padding import deferred, pad_rows

pytestmark = pytest.mark.filterwarnings("error:Replayed")  # or the plain model would pass them all
each_model = pytest.mark.parametrize("name", [*FAMILY, *VECTOR_MODELS, "StratifiedUNet"])


def pair(name, device):
    """Return a replayed model and a plain copy of it. In float64, small gradients compare too."""
    model = random_model(name, device).double()
    return Replayed(model), copy.deepcopy(model)


def assert_same_step(replayed, plain, sizes=(200, 30), wrap=lambda f: f):
    actual, expected = (step_of(wrap(model), model, sizes) for model in (replayed, plain))
    assert_matches(actual, expected, torch.float32)


@each_model
@pytest.mark.parametrize("sizes", [(200, 0, 90), (1,), ()])
@pytest.mark.parametrize("spare", [1, 50])
def test_padding_changes_nothing(name, sizes, spare, device, monkeypatch):
    def padded(feat, *args, **kwargs):
        geometry = model.geometry(feat, *args, **kwargs)
        capacity = [size + spare for size in geometry.sizes()]
        return model.features(pad_rows(feat, capacity[0]), geometry.padded(capacity))[: len(feat)]

    def rand_anew(*shape, rand=torch.rand, **options):
        return rand(*shape, **options | {"generator": torch.Generator().manual_seed(0)})

    if device == "cpu":  # There a longer draw would shift all later ones.
        monkeypatch.setattr(torch, "rand", rand_anew)
    model = random_model(name, device).double()
    plain = copy.deepcopy(model)
    assert_matches(step_of(padded, model, sizes), step_of(plain, plain, sizes), torch.float32)


@each_model
def test_a_recording_pads_as_the_geometry_does(name, device):
    model, geometries = random_model(name, device).double(), []

    def note(feat, *args, **kwargs):
        geometries.append(model.geometry(feat, *args, **kwargs))
        return model.features(feat, geometries[-1])

    for sizes in ((200, 0, 90), (40,), ()):
        step_of(note, model, sizes)
    lender = None
    for spare in (50, 1):
        capacity = [size + spare for size in geometries[0].sizes()]
        inputs = lender = Inputs(example := deferred(geometries[0], capacity), lender)
        for geometry in geometries:
            inputs.load(deferred(geometry, capacity))
            both = inputs.padded(example), geometry.padded(capacity)
            for own, expected in zip(*map(tree_leaves, both), strict=True):
                assert own is expected or (own.dtype == expected.dtype and own.equal(expected))


@each_model
def test_replay_equals_the_model(name, cuda):
    replayed, plain = pair(name, cuda)
    for sizes in ((300, 90), (290, 95), (30,), (900, 0, 5), (300, 90), ()):
        for is_training in (True, False):
            replayed.train(is_training), plain.train(is_training)
            with torch.set_grad_enabled(is_training):
                assert_same_step(replayed, plain, sizes)
        with torch.no_grad():
            for parameter in (*replayed.parameters(), *plain.parameters()):
                parameter *= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pa.models.PointTransformerV1, pa.models.PointTransformerV2])
def test_compiled_at_the_published_size(kind, cuda):
    torch.manual_seed(0)
    model, (feat, xyz, ptr, _) = kind(6, 20).to(cuda), voxel_batch(9000, 7000, device=cuda)
    with torch.autocast(cuda, torch.bfloat16):
        Replayed(model, compiled=True)(feat, xyz, ptr).float().square().mean().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())


def test_a_geometry_that_the_caller_has_built(device):
    def with_choices(model):
        def call(feat, *args, **kwargs):
            geometry = getattr(model, "model", model).geometry(feat, *args, **kwargs)
            return model.features(feat, geometry._replace(curve_choices=choices))

        return call

    replayed, plain = pair("PT-v3m1", device)
    for first in range(2):
        choices = (torch.arange(3, device=device) + first).remainder(3).repeat(3, 1)
        assert_same_step(replayed, plain, wrap=with_choices)


def _through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _through_a_file])
def test_a_copy_has_its_own_weights(duplicate, device):
    replayed, plain = pair("PT-v3m1", device)
    assert_same_step(replayed, plain)
    twin, plain_twin = duplicate(replayed), copy.deepcopy(plain)
    with torch.no_grad():
        for parameter in (*twin.parameters(), *plain_twin.parameters()):
            parameter *= 0.5
    assert_same_step(twin, plain_twin)
    assert_same_step(replayed, plain)


def test_it_has_the_keys_of_the_model_and_loads_those_of_old():
    replayed = Replayed(random_model("PT-v3m2", "cpu"))
    state = {key: x + 1 for key, x in replayed.model.state_dict().items()}
    assert [*replayed.state_dict()] == [*state]
    for prefix in ("", "model."):
        replayed.model.reset_parameters()
        replayed.load_state_dict({prefix + key: x for key, x in state.items()})
        torch.testing.assert_close(replayed.model.state_dict(), state)


def _with_head(model):
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(12, 8, False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    model.seg_head = head.to(model.seg_head.weight)


def _set_all(kind, name, value):
    return lambda model: [setattr(x, name, value) for x in model.modules() if isinstance(x, kind)]


CHANGES = {
    "head with BatchNorm": _with_head,
    "SyncBatchNorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "momentum": _set_all(nn.BatchNorm1d, "momentum", 0.7),
    "cumulative momentum": _set_all(nn.BatchNorm1d, "momentum", None),
    "drop rate": _set_all(pa.nn.DropPath, "drop_prob", 0.6),
    "activation": lambda model: setattr(model.backbone.enc.enc1.block0.mlp[0], "act", nn.Tanh()),
    "one part in evaluation": lambda model: model.backbone.embedding.eval(),
    "new memory": lambda model: model.float().double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_replayed(change, cuda):
    replayed, plain = pair("PT-v3m1", cuda)
    assert_same_step(replayed, plain)
    CHANGES[change](replayed), CHANGES[change](plain)
    assert_same_step(replayed, plain)


def _move_the_activation(model):
    down = model.backbone.enc.enc1.down
    down.norm.append(down.act.pop(0))


EDITS = CHANGES | {
    "moved layer": _move_the_activation,
    "new parameter": lambda model: setattr(model.seg_head, "bias", nn.Parameter(torch.ones(3))),
    "no parameter": lambda model: setattr(model.seg_head, "bias", None),
    "new attribute": lambda model: setattr(model.seg_head, "forward", print),
    "class": lambda model: setattr(model.seg_head, "__class__", nn.Identity),
    "hook": lambda model: model.seg_head.register_full_backward_hook(print),
    "list": lambda model: model.notes.append(1),
    "traced": lambda model: setattr(model, "seg_head", torch.jit.trace(nn.ReLU(), torch.ones(1))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_noticed(edit):
    model = random_model("PT-v3m1", "cpu").double()
    model.notes = []
    before = Inspection(model)
    state = before.state()
    step_of(model, model, (50,))
    assert before.is_of(model) and before.state() == state and not before.doubt()
    EDITS[edit](model)
    after = before if before.is_of(model) else Inspection(model)
    assert after.doubt() or after.state() != state


@pytest.mark.parametrize(
    ("kind", "method", "is_replayed"),
    [
        (nn.GELU, "forward", False),
        (nn.BatchNorm1d.__base__, "forward", False),
        (pa.nn.PatchAttention, "forward", False),
        (pa.models.ptv3.Block, "add_attention", True),
    ],
)
def test_a_patched_class_is_noticed(kind, method, is_replayed, monkeypatch):
    model = random_model("PT-v3m1", "cpu")
    model.seg_head = nn.BatchNorm1d(3)
    before = Inspection(model)
    monkeypatch.setattr(kind, method, lambda self, feat, *_: feat)
    after = Inspection(model)
    assert not before.is_of(model)
    assert after.state() != before.state()
    assert (after.doubt() is None) == is_replayed


@each_model
def test_an_unedited_model_keeps_its_inspection(name):
    model = random_model(name, "cpu").double()
    before = Inspection(model)
    step_of(model, model, (50,))
    copy.deepcopy(model)
    assert before.is_of(model)
    assert before.doubt() is None


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.is_on = base, True

    def forward(self, x):
        return self.base(x) + self.is_on * x[:, :3]


def test_unknown_code_runs_plainly_and_says_so_once(cuda):
    replayed, plain = pair("PT-v3m2", cuda)
    assert_same_step(replayed, plain)
    for model in (replayed, plain):
        model.seg_head = Adapter(model.seg_head)
    with pytest.warns(match=r"Replayed: runs the plain model, since seg_head \(Adapter\)"):
        assert_same_step(replayed, plain)
    replayed.seg_head.is_on = plain.seg_head.is_on = False
    assert_same_step(replayed, plain)


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_run_at_every_call(is_global, device):
    model, calls = random_model("PT-v3m2", device), []
    replayed = Replayed(model)
    step_of(replayed, model, (50,))
    hooks = nn.modules.module.register_module_forward_hook, model.seg_head.register_forward_hook
    with hooks[not is_global](lambda layer, *_: calls.append(layer)):
        for _ in range(3):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                step_of(replayed, model, (50,))
    assert calls.count(model.seg_head) == 3


def test_threads_and_streams_get_their_own_results(cuda):
    replayed, plain = (model.eval() for model in pair("PT-v3m1", cuda))
    feat, xyz, ptr, voxels = voxel_batch(300, 90, device=cuda)

    @torch.no_grad()
    def call(model, i):
        with torch.cuda.stream(torch.cuda.Stream()):
            return model(i * feat.double(), xyz, ptr, voxels=voxels).cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        actual = [*threads.map(partial(call, replayed), range(64))]
    assert_matches(actual, [call(plain, i) for i in range(64)], torch.float32)


def _twice(function):
    return lambda feat, *args, **kw: function(feat, *args, **kw) * function(-feat, *args, **kw)


def _with_penalty(function):
    def call(feat, *args, **kwargs):
        out = function(feat, *args, **kwargs)
        return out + torch.autograd.grad(out.sum(), feat, create_graph=True)[0].square().mean()

    return call


@pytest.mark.parametrize("wrap", [_twice, _with_penalty])
def test_passes_that_the_memory_does_not_hold(wrap, cuda):
    assert_same_step(*pair("PT-v3m1", cuda), wrap=wrap)


def test_under_checkpointing(cuda):
    with pytest.warns(match="Replayed: runs the plain model, since the call is under checkp"):
        assert_same_step(
            *pair("PT-v3m2", cuda), wrap=lambda f: partial(checkpoint, f, use_reentrant=False)
        )


def test_a_kept_output_does_not_end_the_replays(cuda, monkeypatch):
    (replayed, plain), replays = pair("PT-v3m2", cuda), []
    feat, xyz, ptr, voxels = voxel_batch(200, 30, device=cuda)
    kept = replayed(feat.double().requires_grad_(), xyz, ptr, voxels=voxels)
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(replay(x)))
    assert_same_step(replayed, plain)
    assert len(replays) == 2 and kept.requires_grad


def test_the_collector_frees_an_old_one_during_a_capture(cuda):
    old, _ = pair("PT-v3m2", cuda)
    step_of(old, old, (50,))
    (replayed, plain), thresholds = pair("PT-v3m2", cuda), gc.get_threshold()
    vars(old)["cycle"] = old
    del old
    gc.set_threshold(50, 2, 2)
    try:
        assert_same_step(replayed, plain)
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.slow
def test_beside_the_graphs_of_inductor(cuda):
    replayed, plain = pair("PT-v3m1", cuda)
    assert_same_step(replayed, plain)
    product = torch.compile(lambda x: x @ x, mode="reduce-overhead")
    for _ in range(3):
        product(torch.ones(64, 64, device=cuda))
    torch.cuda.empty_cache()
    assert_same_step(replayed, plain)


def test_memory_stays_bounded(cuda):
    model, draw, reserved = random_model("LitePT-v1", cuda), random.Random(0), []
    replayed = Replayed(model)
    for _ in range(600):
        step_of(replayed, model, (draw.randint(1700, 2300),))
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[300:]) <= 1.2 * max(reserved[:300])


def test_memory_stays_near_that_of_the_plain_model(cuda):
    def reserved(function):
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        model.requires_grad_(False)
        for part in (model.seg_head, model.backbone.dec, model):
            part.requires_grad_()
            for count in (400_000, 340_000):
                xyz = torch.rand(count, 3, device=cuda) * torch.tensor([12, 12, 0.02], device=cuda)
                with torch.autocast(cuda, torch.bfloat16):
                    function(xyz.repeat(1, 2), xyz).float().mean().backward()
        return torch.cuda.max_memory_reserved() - before

    model = pa.models.Segmentor(pa.models.PointTransformerV3(6, grid_size=0.02), 20).to(cuda)
    assert reserved(Replayed(model)) <= 1.4 * reserved(model)


def test_on_the_cpu_it_calls_the_model():
    model = random_model("PT-v3m2", "cpu")
    actual, expected = (step_of(f, model, (50,)) for f in (Replayed(model), model))
    assert all(map(torch.equal, actual, expected))


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match=r"Replayed: model must be one of pa\.models"):
        Replayed(nn.Linear(1, 1))


def test_a_subclass_keeps_its_forward(device):
    class Doubled(pa.models.Segmentor):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    model = Doubled(random_model("PT-v3m2", device).backbone, 3).to(device, torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_same_step(Replayed(model), copy.deepcopy(model))
