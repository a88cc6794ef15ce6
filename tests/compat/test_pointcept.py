"""The plug-in on a small framework of our own: what it takes over, and what it leaves alone."""

import copy
import functools
import gc
import importlib
import linecache
import os
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_pointattn as pa
from tests.compat.test_imports import python, run, write  # noqa: F401
from tests.helpers.small_pointcept import FILES
from torch_pointattn.compat.pointcept import _known, _recognition, _report, _twin, plug_into
from torch_pointattn.compat.pointcept._recognition import fingerprint

CONFIG = dict(type="PT-v3m2", order=("z", "hilbert"), stride=(2, 2), drop_path=0.0)
CONFIG |= dict(enc_depths=(1, 2, 1), enc_channels=(8, 16, 16), enc_num_head=(1, 2, 2))
CONFIG |= dict(dec_depths=(1, 1), dec_channels=(8, 8), dec_num_head=(1, 1), layer_scale=0.5)
CONFIG |= dict(enc_patch_size=(16,) * 3, dec_patch_size=(16,) * 2, shuffle_orders=False)
CLASSES = {"PT-v3m2": "Backbone", "DefaultSegmentorV2": "Segmentor"}
CLASSES |= {"LovaszLoss": "Loss", "CenterShift": "Shift"}


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "pointcept"]:
        del sys.modules[name]
    _recognition._file.cache_clear(), _recognition._binding.cache_clear(), linecache.clearcache()


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import the framework with some text replaced. Its unedited version is a known one."""

    def load(old="", new=""):
        assert old in "".join(FILES.values())
        forget()
        write(tmp_path, {name: text.replace(old, new) for name, text in FILES.items()})
        importlib.invalidate_caches()
        parts = importlib.import_module("pointcept.parts")
        plug_into(type(parts.MODELS))
        return parts

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(_report, "_names", {"Replaced": {}})
    monkeypatch.setattr(_report, "_is_shown", False)
    parts = load()
    known = {name: fingerprint(getattr(parts, kind)) for name, kind in CLASSES.items()}
    monkeypatch.setattr(_known, "FINGERPRINTS", known)
    yield load
    forget()


def batch_of(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    cells = torch.cat([torch.randperm(512, generator=generator)[:n] for n in (90, 60)])
    voxels = torch.stack(torch.unravel_index(cells, (8, 8, 8)), 1)
    batch = dict(grid_coord=voxels, coord=voxels / 10, offset=torch.tensor([90, 150]))
    batch |= dict(feat=torch.rand(150, 6, generator=generator), color=voxels.flip(1).float())
    return {key: x.to(device) for key, x in batch.items()}


def plain(backbone, config=CONFIG):
    """Return our own model with a backbone's state, and its arguments."""
    model = pa.models.from_pointcept("PT-v3m2", config).to(next(backbone.parameters()))
    model.load_state_dict(backbone.state_dict())
    batch = batch_of(next(backbone.parameters()).device)
    inputs = batch["feat"].to(next(model.parameters())), batch["coord"]
    return model, (*inputs, pa.ptr_from_offset(batch["offset"])), dict(voxels=batch["grid_coord"])


def test_backbone_keeps_its_state_and_runs_our_model(load, device):
    parts = load()
    torch.manual_seed(0)
    theirs, after = (
        parts.Backbone(**{k: x for k, x in CONFIG.items() if k != "type"}),
        torch.rand(1),
    )
    torch.manual_seed(0)
    backbone = parts.MODELS.build(CONFIG)
    assert torch.rand(1) == after and isinstance(backbone, parts.Backbone)
    assert [*backbone.state_dict()] == [*theirs.state_dict()]
    assert_close([*backbone.parameters()], [*theirs.parameters()], rtol=0, atol=0)

    backbone(batch_of())  # The twin must follow the move.
    model, inputs, options = plain(backbone.to(device, torch.float64))  # A replay sums otherwise.
    for _ in range(2):  # A GPU replays the second call.
        point = backbone(batch_of(device) | dict(feat=inputs[0]))
        expected = model(*inputs, **options)
        assert_close(point["feat"], expected)
        (point["feat"].square().sum() + expected.square().sum()).backward()
        assert_close(*({k: x.grad for k, x in m.named_parameters()} for m in (backbone, model)))


def test_only_a_model_that_stays_as_it_is_gets_recorded(load, monkeypatch):
    backbone, replays, features = load().MODELS.build(CONFIG), [], pa.models.Replayed.features
    monkeypatch.setattr(
        pa.models.Replayed, "features", lambda *x: replays.append(1) or features(*x)
    )
    for eps in (0.1, 0.2, 0.3):
        next(x for x in backbone.modules() if isinstance(x, nn.LayerNorm)).eps = eps
        backbone(batch_of())
    assert not replays
    backbone(batch_of())
    assert replays


def test_only_a_testers_fragments_are_recorded_in_evaluation(load):
    backbone = load().MODELS.build(CONFIG).eval()
    backbone(batch_of())
    binding = backbone._twin.of(backbone)
    with torch.no_grad():
        repays = [binding.repays_replay(rows, False) for rows in (70, 80, 80, 90, 10**6)]
    assert repays == [False, False, True, True, False]
    assert not binding.repays_replay(90, False)


@pytest.mark.filterwarnings("error:Replayed")
@torch.no_grad()
def test_fragments_that_are_replayed_ahead_give_the_plain_result(load, cuda):
    backbone, batch = load().MODELS.build(CONFIG).to(cuda, torch.float64).eval(), batch_of(cuda)
    feats = [batch["feat"].double() * i for i in range(20)]
    actual = [backbone(batch | dict(feat=x))["feat"] for x in feats]
    assert backbone._twin.latest(False).replayed.is_steady
    with torch.enable_grad():
        assert_close(actual, [backbone(batch | dict(feat=x))["feat"] for x in feats])


def with_statistics(parts, device):
    backbone = parts.MODELS.build(CONFIG | dict(drop_path=0.3))
    backbone.embedding.stem.norm = nn.BatchNorm1d(8)
    backbone.shuffle_orders = True
    return backbone.to(device, torch.float64)


def without_gradient(backbone):
    backbone.embedding.stem.linear.requires_grad_(False)


def in_new_memory(backbone):
    for x in backbone.embedding.stem.norm.state_dict(keep_vars=True).values():
        x.data = x.data + 1


LATE_EDITS = {
    "none": lambda x: None,
    "layer": lambda x: setattr(x.get_submodule("enc.enc0.block0.mlp.0"), "act", nn.Tanh()),
    "setting": lambda x: setattr(x.embedding.stem.norm, "momentum", 0.5),
    "frozen": without_gradient,
    "memory": in_new_memory,
    "hook": lambda x: x.embedding.register_forward_hook(print),
    "missing part": lambda x: delattr(x.enc.enc1, "down"),
}


@pytest.mark.filterwarnings("error:Replayed")
@pytest.mark.parametrize("edit", LATE_EDITS)
def test_a_replay_ahead_of_the_check_leaves_no_trace_after_an_edit(load, cuda, monkeypatch, edit):
    parts, results = load(), []
    batch = batch_of(cuda) | dict(feat=batch_of(cuda)["feat"].double())
    for replays in (True, False):
        if not replays:
            monkeypatch.setattr(_twin.Binding, "repays_replay", lambda *_: False)
        torch.manual_seed(0)
        backbone, feats = with_statistics(parts, cuda), []
        for step in range(9):
            if step == 4:
                assert backbone._twin.latest(True).replayed.is_steady == replays
                LATE_EDITS[edit](backbone)
            if "by" not in (point := backbone(batch)):
                feats.append(point["feat"])
                point["feat"].square().sum().backward()
        grads = [x.grad for x in backbone.parameters()]
        draws = torch.rand(1), torch.rand(1, device=cuda)
        results.append((feats, grads, backbone.state_dict(), draws))
    assert_close(*results)


def test_a_missed_replay_falls_back_with_the_same_draws(load):
    backbone, results = with_statistics(load(), "cpu"), []
    batch = batch_of() | dict(feat=batch_of()["feat"].double())
    for is_steady in (False, False, True):
        torch.manual_seed(0)
        backbone._twin.of(backbone).replayed.is_steady = is_steady
        results.append((backbone(batch)["feat"], torch.rand(1)))
    assert_close(results[1], results[2], rtol=0, atol=0)
    backbone._twin.of(backbone).replayed.is_steady = True
    with pytest.raises(RuntimeError, match="feat must have shape"):
        backbone(batch | dict(feat=batch["feat"][:, :2]))
    del backbone.enc.enc1.down
    assert "by" in backbone(batch)


@pytest.mark.parametrize("has_room", [True, False])
def test_recordings_outlast_a_validation_if_there_is_room(load, device, monkeypatch, has_room):
    monkeypatch.setattr(_twin, "_has_room", lambda device: has_room)
    backbone, bindings = load().MODELS.build(CONFIG).to(device), []
    for training in (True, True, False, True):
        backbone.train(training)(batch_of(device))
        bindings.append(backbone._twin.of(backbone))
    assert (bindings[3] is bindings[0]) == has_room
    backbone.eval()(batch_of(device))
    backbone.get_submodule("enc.enc0.block0.mlp.0").act = nn.Tanh()
    assert backbone._twin.of(backbone.train()) is not bindings[3]


def test_chain_of_levels(load, device):
    config = CONFIG | dict(enc_mode=True)
    backbone = load().MODELS.build(config).to(device)
    point = backbone(batch_of(device) | dict(grid_size=0.1, name=["a", "b"]))
    model, inputs, options = plain(backbone, config)
    for s, level in reversed([*enumerate(model.levels(*inputs, **options))]):
        assert_close((point["feat"], point["coord"]), (level.feat, level.xyz))
        assert_close(point["offset"], level.ptr[1:].long())
        assert_close(point["color"], level.xyz.flip(1) * 10)
        assert (point["grid_size"], point["name"]) == (0.1 * 2**s, ["a", "b"])
        if s:
            assert_close(point["pooling_inverse"], level.cluster.long())
            assert_close(point["idx_ptr"].diff(), level.cluster.bincount())
            point = point["pooling_parent"]
    assert "pooling_parent" not in point


def test_only_unknown_callers_get_curves_and_sparse_tensors(load):
    config = dict(type="DefaultSegmentorV2", backbone=CONFIG)
    assert "sparse_conv_feat" not in load().MODELS.build(config)(batch_of())
    assert "sparse_conv_feat" in load().MODELS.build(CONFIG)(batch_of())
    edited = load("self.backbone(batch)", "self.backbone(dict(batch))")
    point = edited.MODELS.build(config)(batch_of())
    assert "sparse_conv_feat" in point and "by" not in point


def outcomes(parts):
    """Tell whose backbone and whose transform run."""
    shift = parts.TRANSFORMS.build(dict(type="CenterShift"))
    is_ours = isinstance(shift(dict(coord=np.ones((2, 3)))), dict)
    return "by" not in parts.MODELS.build(CONFIG)(batch_of()), is_ours


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Has the keys", "It has the keys", (True, True)),
        ("return author()", "return (author(\n            ))  # tidy", (True, True)),
        ("def author():", "def unused(): pass\n        def author():", (True, True)),
        ("False, False, 1", "False, False, 2", (False, True)),
        ("depth or 5", "depth or 6", (False, True)),
        ("from torch import nn", "import torch.nn as nn", (False, True)),
        ('author():\n            return "its', 'author():\n            return "my', (True, False)),
        ("apply_z = True", "apply_z = 1", (True, False)),
    ],
)
def test_edited_files(load, old, new, expected):
    assert outcomes(load(old, new)) == expected


def test_code_that_was_swapped_at_run_time(load):
    parts = load()
    call = parts.Shift.__call__
    parts.Shift.__call__ = functools.wraps(call)(lambda self, sample: "mine")
    parts.Point = type("Point", (parts.Point,), {})
    assert outcomes(parts) == (False, False)
    parts = load()
    parts.author, parts.nn = lambda: "mine", copy.copy(torch.nn.__spec__)
    vars(parts.nn).update(vars(nn))
    assert outcomes(parts) == (False, False)


def test_subclass_runs_as_written(load):
    parts = load()
    parts.MODELS.classes["PT-v3m2"] = type("Backbone", (parts.Backbone,), {})
    parts.TRANSFORMS.classes["CenterShift"] = type("Mine", (parts.Shift,), {})
    assert outcomes(parts) == (False, False)


class Mine(nn.GELU):
    pass


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda x: x.attn.qkv.register_forward_hook(print), "has a hook"),
        (lambda x: setattr(x.attn, "width", 2), "enc.enc1.block0.attn has another width"),
        (lambda x: setattr(x.attn, "forward", print), "has another forward"),
        (lambda x: x.add_module("adapter", nn.Linear(1, 1)), "block0 has other parts"),
        (lambda x: setattr(x, "attn", nn.Identity()), "attn has become a Identity"),
        (lambda x: setattr(x.attn, "proj", Mine()), "proj has become a Mine"),
        (lambda x: setattr(type(x), "forward", print), "has changed since it was built"),
    ],
)
def test_twin_steps_aside_for_a_changed_model(load, capsys, edit, reason):
    backbone = load().MODELS.build(CONFIG)
    assert "by" not in backbone(batch_of())
    edit(backbone.enc.enc1.block0)
    assert all("by" in backbone(batch_of()) for _ in range(2))
    assert capsys.readouterr().err.count(reason) == 1


def test_twin_follows_stock_layers_modes_and_types(load):
    config = CONFIG | dict(drop_path=0.5)
    backbone = load().MODELS.build(config)
    assert not torch.equal(*(backbone(batch_of())["feat"] for _ in range(2)))
    model, inputs, options = plain(backbone.double().eval(), config | dict(drop_path=0.0))
    for x in (backbone, model):
        x.get_submodule("enc.enc0.block0.mlp.0").act = nn.Tanh()
    batch = batch_of() | dict(feat=inputs[0])
    assert_close(backbone(batch)["feat"], model(*inputs, **options))


def test_copies_are_independent(load):
    backbone = load().MODELS.build(CONFIG)
    expected = backbone(batch_of())["feat"]
    copies = copy.deepcopy(backbone), pickle.loads(pickle.dumps(backbone))
    nn.init.zeros_(backbone.embedding.stem.linear.weight)
    for other in copies:
        assert_close(other(batch_of())["feat"], expected)
    assert not torch.allclose(backbone(batch_of())["feat"], expected)


def test_report_comes_once_with_reasons(load, capsys):
    parts = load("apply_z = True", "apply_z = False")
    assert "by" in parts.MODELS.build(CONFIG | dict(attn_drop=0.1))(batch_of())
    for _ in range(2):
        trainer = parts.TRAINERS.build(dict(type="Trainer", losses=[dict(type="LovaszLoss")]))
    logits, labels = torch.randn(9, 3), torch.arange(9) % 3 - 1
    expected = 2 * pa.lovasz_softmax(logits, labels, ignore_index=-1)
    assert trainer.losses[0](logits, labels) == expected
    assert " ".join(capsys.readouterr().err.split()) == (
        "torch_pointattn in Pointcept: Replaced: LovaszLoss "
        "Not replaced, because attn_drop is supported only as 0, got 0.1: PT-v3m2 "
        "Not replaced, because its code, or code that it uses, is not that of "
        f"{_known.VERSIONS}: CenterShift"
    )


@pytest.mark.parametrize("settings", [dict(mode="binary"), dict(ignore_index=None)])
def test_other_losses_stay(load, settings):
    loss = load().LOSSES.build(dict(type="LovaszLoss", **settings))
    assert loss(torch.randn(2, 3), torch.tensor([0, 1])) == "its author"


@pytest.mark.parametrize("plugged_in_first", [False, True])
def test_a_run_resumes_on_the_other_optimiser(load, device, plugged_in_first):
    parts, settings = load(), dict(lr=0.1, weight_decay=0.05, betas=(0.8, 0.9))

    def train(sides):
        weights, saved = [torch.ones(3, device=device, requires_grad=True) for _ in "ab"], None
        for is_ours in sides:
            groups = [dict(params=weights[:1]), dict(params=weights[1:], lr=0.01), dict(params=[])]
            build = functools.partial(
                parts.OPTIMIZERS.build, dict(type="AdamW", params=groups, **settings)
            )
            optimizer = build() if is_ours else torch.optim.AdamW(groups, **settings)
            if saved:
                optimizer.load_state_dict(saved)
            assert not is_ours or all(group["fused"] for group in optimizer.param_groups)
            scaler = torch.amp.GradScaler(device)
            for factor in (1, torch.inf, 3):
                optimizer.zero_grad()
                scaler.scale(factor * (weights[0] * weights[1]).square().sum()).backward()
                scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update()
            saved = copy.deepcopy(optimizer.state_dict())
        return weights

    assert_close(train([plugged_in_first, not plugged_in_first]), train([False, False]))


@pytest.mark.parametrize("settings", [dict(type="SGD"), dict(type="AdamW", foreach=False)])
def test_other_optimisers_stay(load, settings):
    optimizer = load().OPTIMIZERS.build(dict(params=[nn.Parameter(torch.ones(1))], **settings))
    assert not optimizer.defaults["fused"]


TRAIN = """
    import multiprocessing, sys
    from pointcept.parts import TRANSFORMS, Shift
    import numpy, spconv.pytorch

    if __name__ == "__main__":
        plug_in = sys.modules["torch_pointattn.compat.pointcept"]
        plug_in._known.FINGERPRINTS["CenterShift"] = plug_in._recognition.fingerprint(Shift)
        shift = TRANSFORMS.build(dict(type="CenterShift"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(shift, [dict(coord=numpy.ones((1, 3)))])["coord"])
"""


def test_enable_reaches_spawned_workers_until_disabled(tmp_path, python):  # noqa: F811
    write(tmp_path, FILES | {"train.py": TRAIN})
    command = functools.partial(run, tmp_path, "-m", "torch_pointattn.compat", python=python)
    probe = "import sys; print('torch' in sys.modules)"
    command("enable", "pointcept")
    assert run(tmp_path, "-c", probe, python=python) == "False\n"
    assert run(tmp_path, "train.py", python=python) == "[[0. 0. 0.]]\n"
    assert command("disable", "pointcept") == "disabled\n"


def test_all_means_the_stand_ins_alone():
    from torch_pointattn.compat._aliases import FOR_POINTCEPT, packages_named

    assert {*FOR_POINTCEPT} < {*packages_named(["all"])}
    assert "pointcept" not in packages_named(["all"])
    assert packages_named(["pointcept"]) == ["pointcept"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_leaves_its_parents_garbage_alone(load):
    load(), gc.disable()
    try:
        garbage = Mine()
        vars(garbage)["cycle"], watched = garbage, weakref.ref(garbage)
        del garbage
        if (child := os.fork()) == 0:
            gc.collect(), os._exit(watched() is None)
    finally:
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
