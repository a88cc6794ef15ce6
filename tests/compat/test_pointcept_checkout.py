"""The plug-in beside Pointcept's own code, on the checkout in $TORCH_POINTATTN_POINTCEPT.

The aliases last, so run this file by itself. Run as a module, it prints a checkout's fingerprints.
"""

import copy
import os
import random
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_pointattn as pa
from torch_pointattn.compat.pointcept import _backbones, _fragments, _known, _transforms
from torch_pointattn.compat.pointcept._recognition import fingerprint
from torch_pointattn.compat.pointcept._takeover import Takeover

CHECKOUT = os.environ.get("TORCH_POINTATTN_POINTCEPT")
pytestmark = [
    pytest.mark.skipif(not CHECKOUT, reason="no Pointcept; set TORCH_POINTATTN_POINTCEPT"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def registries(folder):
    from importlib.util import find_spec

    from benchmarks.pointcept_checkout import open_checkout

    open_checkout(folder, "plug-in", with_peft=all(map(find_spec, ("peft", "transformers"))))
    import pointcept.engines.train  # noqa: F401
    from pointcept.datasets import DefaultDataset
    from pointcept.datasets.transform import TRANSFORMS, Compose
    from pointcept.engines.test import TESTERS
    from pointcept.models.builder import MODELS
    from pointcept.models.losses.builder import LOSSES

    found = dict(DefaultDataset=DefaultDataset, Compose=Compose) | TESTERS.module_dict
    return found | MODELS.module_dict | LOSSES.module_dict | TRANSFORMS.module_dict


@pytest.fixture(scope="module", autouse=True)
def classes():
    return registries(CHECKOUT)


@contextmanager
def without_plug_in():
    from pointcept.utils.registry import Registry

    with mock.patch.object(Registry, "build", Registry.build.__wrapped__):
        yield


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def both(build, *args):
    """Build Pointcept's, and then ours from the same seed."""
    with without_plug_in():
        seed(0)
        theirs = build(*copy.deepcopy(args))
    seed(0)
    return theirs, build(*copy.deepcopy(args))


def config(name):
    from pointcept.utils.config import Config

    if not (path := Path(CHECKOUT, "configs", f"{name}.py")).exists():
        pytest.skip(f"this version has no {name}")
    return Config.fromfile(str(path))


def test_every_class_is_recognised(classes):
    found = {name: fingerprint(classes[name]) for name in _known.FINGERPRINTS if name in classes}
    assert len(found) > 30
    assert [name for name, x in found.items() if x not in _known.FINGERPRINTS[name]] == []


def small(kind, **options):
    sizes = dict(stride=(2, 2), enc_depths=(2, 1, 5), enc_num_head=(1, 2, 2), dec_num_head=(1, 2))
    sizes |= dict(enc_channels=(12, 24, 36), dec_channels=(18, 24), dec_depths=(2, 1))
    sizes |= dict(enc_patch_size=(32,) * 3, dec_patch_size=(32,) * 2, order=pa.nn.CURVES)
    if kind == "LitePT-v1":
        sizes |= dict(enc_conv=(True, True, False), enc_attn=(False, True, True))
        sizes |= dict(dec_conv=(True, False), dec_attn=(False, True))
        sizes |= dict(enc_rope_freq=(100.0,) * 3, dec_rope_freq=(100.0,) * 2)
    return dict(type=kind, in_channels=6, drop_path=0.0) | sizes | options


V2 = dict(type="PT-v2m2", in_channels=6, num_classes=5, grid_sizes=(0.1, 0.3))
V2 |= dict(enc_depths=(1, 2), enc_channels=(16, 32), enc_groups=(2, 4), enc_neighbours=(8, 8))
V2 |= dict(dec_depths=(1, 1), dec_channels=(16, 16), dec_groups=(2, 2), dec_neighbours=(8, 8))
BACKBONES = {
    "m1": small("PT-v3m1"),
    "m1_encoder": small("PT-v3m1", enc_mode=True, shuffle_orders=False),
    "m1_table": small("PT-v3m1", enable_flash=False, enable_rpe=True),
    "m1_pdnorm": small("PT-v3m1", pdnorm_bn=True, pdnorm_ln=True),
    "m2": small("PT-v3m2", layer_scale=0.5, traceable=True),
    "m2_encoder": small("PT-v3m2", enc_mode=True, mask_token=True, freeze_encoder=False),
    "m2_frozen": small("PT-v3m2", freeze_encoder=True),
    "m3": small("PT-v3m3", rope_base=10, dec_rope_enable=False),
    "m3_encoder": small("PT-v3m3", rope_base=10, enc_mode=True),
    "litept": small("LitePT-v1"),
    "litept_encoder": small("LitePT-v1", enc_mode=True),
    "v2": V2,
    "v2_features": V2 | dict(num_classes=0, unpool_backend="interp", pe_multiplier=True),
    "v1": dict(type="PointTransformer-Seg26", in_channels=6, num_classes=5),
}


def batch_of(device, sizes=(700, 500), edges=(24, 12)):
    """Clouds of unique voxels, whose curves differ in depth."""
    generator = torch.Generator().manual_seed(1)
    cells = [
        torch.randperm(x**3, generator=generator)[:n] for n, x in zip(sizes, edges, strict=True)
    ]
    voxels = [
        torch.stack(torch.unravel_index(x, (n,) * 3), 1) for x, n in zip(cells, edges, strict=True)
    ]
    voxels, noise = torch.cat(voxels), torch.rand(sum(sizes), 15, generator=generator)
    batch = dict(grid_coord=voxels, coord=(voxels + noise[:, :3]) / 20, feat=noise[:, 3:9])
    batch |= dict(origin_coord=noise[:, 9:12], color=noise[:, 12:], segment=voxels[:, 0] % 6 - 1)
    batch |= dict(offset=torch.tensor(sizes).cumsum(0), grid_size=torch.tensor(0.05))
    return {key: x.to(device) for key, x in batch.items()} | dict(condition=["S3DIS"] * 2)


@contextmanager
def in_float32():
    """Keep Pointcept from casting attention's inputs down, and cuDNN from TF32."""
    to = torch.Tensor.to
    with (
        mock.patch.object(torch.Tensor, "half", torch.Tensor.float),
        mock.patch.object(
            torch.Tensor, "to", lambda x, *a, **k: x if a == (torch.bfloat16,) else to(x, *a, **k)
        ),
    ):
        yield


def assert_near(actual, expected, name=""):
    bound = 2e-3 * float(expected.detach().abs().max()) + 1e-5
    assert_close(actual, expected, rtol=0, atol=bound, msg=lambda text: f"{name}: {text}")


def levels_of(point):
    """Return the Points of a chain, the finest first, and each one's row for the finest's rows."""
    points = [point]
    while "pooling_parent" in points[0]:
        points.insert(0, points[0]["pooling_parent"])
    while "unpooling_parent" in points[-1]:
        points.append(points[-1]["unpooling_parent"])
    rows = [torch.arange(len(points[0].feat), device=point.feat.device)]
    for coarse in points[1:]:
        rows.append(coarse.pooling_inverse[rows[-1]])
    return points, rows


def summary(result):
    """Return all that a backbone's result says, whatever the order of its coarse rows."""
    if isinstance(result, torch.Tensor):
        return {"feat0": result}
    said = {}
    for s, (point, rows) in enumerate(zip(*levels_of(result), strict=True)):
        for key in {"feat", "coord", "grid_coord", "batch", "origin_coord", "color", "mask"} & {
            *point
        }:
            said[f"{key}{s}"] = point[key][rows]
        said |= {f"{key}{s}": point[key] for key in {"offset", "grid_size"} & {*point}}
        if "idx_ptr" in point:
            said[f"idx_ptr{s}"] = point.idx_ptr.diff()[rows]
    return said


def ran_ours(model):
    """Tell whether a model has backbones, and the twin of each serves it."""
    backbones = [x for x in model.modules() if isinstance(x, _backbones.Backbone)]
    return backbones and all(x._twin.of(x) is not None for x in backbones)


@pytest.mark.parametrize("case", BACKBONES)
def test_backbones(case, device, classes):
    from pointcept.models import build_model

    if BACKBONES[case]["type"] not in classes:
        pytest.skip("this version lacks the model")
    theirs, ours = (x.to(device) for x in both(build_model, BACKBONES[case]))
    assert not ran_ours(theirs)
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for model in (ours, theirs):  # A bias of 0 would leave some ReLUs at their kink.
        seed(1)
        for x in model.parameters():
            x.data += 0.02 * torch.randn_like(x)
    batch = batch_of(device, *[(3000, 2600), (24, 16)] * (case == "v1"))
    if case[0] == "v":  # In float32, some of their ReLUs tip the other way.
        ours.double(), theirs.double()
        batch |= {key: batch[key].double() for key in ("feat", "coord")}
    if case in ("m2_encoder", "litept_encoder"):
        batch["mask"] = batch["feat"][:, 0] < 0.3
        del batch["grid_coord"]
    assert ran_ours(ours)  # After this look, a GPU replays the next call.
    for training in (True, False):
        said = []
        for model in (ours, theirs):
            seed(2)
            with in_float32():
                said.append(summary(model.train(training)(dict(batch))))
            feats = [x for key, x in sorted(said[-1].items()) if "feat" in key]
            if training:
                sum(
                    (x * torch.arange(x.numel()).view_as(x).to(x).sin()).sum() for x in feats
                ).backward()
        assert said[0].keys() == said[1].keys()
        for key, expected in said[1].items():
            (assert_near if expected.is_floating_point() else assert_close)(said[0][key], expected)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    largest = max(x.grad.abs().max() for x in theirs.parameters() if x.grad is not None)
    for (name, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (own.grad is None) == (other.grad is None), name
        if own.grad is not None:
            error = (own.grad - other.grad).norm()
            assert error <= 0.005 * other.grad.norm() + 1e-4 * largest, name


def test_pointcepts_own_layers_can_follow_a_backbone(classes):
    from pointcept.models import build_model
    from pointcept.models.point_transformer_v3.point_transformer_v3m1_base import Block

    block, results = Block(18, 1, 32, order_index=2, enable_flash=False), []
    for model in both(build_model, BACKBONES["m1"]):
        seed(2)
        with in_float32():
            results.append(block(model.eval()(batch_of("cpu"))).feat)
    assert_near(*results)


def test_released_weights_have_their_own_name():
    from pointcept.models import build_model

    name, batch = "PT-v3m1-v1.5.1", batch_of("cpu")
    settings = BACKBONES["m1"] | dict(type=name, order="hilbert")
    backbone, model = build_model(settings).eval(), pa.models.from_pointcept(name, settings).eval()
    model.load_state_dict(backbone.state_dict())
    batch = {key: batch[key][:700] for key in ("feat", "coord", "grid_coord")}
    expected = model(batch["feat"], batch["coord"], voxels=batch["grid_coord"])
    assert_close(backbone(batch | dict(offset=torch.tensor([700]))).feat, expected)
    backbone.enc.register_forward_hook(print)
    with pytest.raises(RuntimeError, match="has a hook"):
        backbone(batch)


CRITERIA = [
    dict(type="CrossEntropyLoss", ignore_index=-1),
    dict(type="LovaszLoss", mode="multiclass", loss_weight=0.7, ignore_index=-1),
]
SEGMENTOR = dict(type="DefaultSegmentorV2", num_classes=5, criteria=CRITERIA)
WRAPPERS = {
    "segmentor": SEGMENTOR | dict(backbone=BACKBONES["m1"], backbone_out_channels=18),
    "probe": SEGMENTOR
    | dict(backbone=BACKBONES["m2_encoder"], backbone_out_channels=72, freeze_backbone=True),
    "lora": SEGMENTOR
    | dict(type="DefaultLORASegmentorV2", backbone=BACKBONES["m2"], backbone_out_channels=18)
    | dict(use_lora=True, lora_dropout=0.0, keywords="student.", replacements=""),
    "classifier": dict(type="DefaultClassifier", backbone=BACKBONES["m2_encoder"])
    | dict(criteria=CRITERIA[:1], num_classes=5, backbone_embed_dim=36),
    "point_group": dict(type="PG-v1m2", backbone=BACKBONES["m1"], backbone_out_channels=18)
    | dict(semantic_num_classes=5, criteria=CRITERIA),
    "prompts": dict(type="PPT-v1m2", backbone=BACKBONES["m1_pdnorm"], criteria=CRITERIA)
    | dict(backbone_out_channels=18, num_classes=(5, 5, 5)),
    "sonata": dict(type="Sonata-v1m1", backbone=BACKBONES["m2_encoder"], head_in_channels=60)
    | dict(head_hidden_channels=16, head_embed_channels=8, head_num_prototypes=8)
    | dict(num_local_view=2, up_cast_level=1, match_max_r=0.3),
}


@pytest.mark.parametrize("case", WRAPPERS)
def test_training_inside_pointcepts_models(case, device, tmp_path):
    from pointcept.models import build_model
    from pointcept.utils.config import ConfigDict

    settings, batch = ConfigDict(WRAPPERS[case]), batch_of(device)
    if case == "classifier":  # BatchNorm over two rows would magnify any rounding.
        batch = batch_of(device, range(100, 260, 10), range(6, 22))
    if case == "lora":
        if not sys.modules["peft"].__spec__.origin:
            pytest.skip("no peft and transformers")
        settings.backbone_path = tmp_path / "weights.pth"
        torch.save(
            {"state_dict": build_model(settings.backbone).state_dict()}, settings.backbone_path
        )
    batch |= dict(instance=batch["segment"], instance_centroid=batch["color"])
    batch |= dict(category=batch["offset"] % 3, grid_size=batch["grid_size"][None])
    for key in ("feat", "coord", "origin_coord", "offset"):
        batch[f"global_{key}"] = batch[f"local_{key}"] = batch[key]
    theirs, ours = (x.to(device) for x in both(build_model, settings))
    assert ran_ours(ours)
    assert [name for name, _ in ours.named_parameters()] == [*dict(theirs.named_parameters())]
    losses = []
    for model in (ours, theirs):
        seed(3)
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for _ in range(3):
            with in_float32():
                losses.append(model(dict(batch))["loss"])
            optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[0] != losses[2]
    assert_near(torch.stack(losses[:3]), torch.stack(losses[3:]))


@pytest.mark.parametrize("case", [x for x in BACKBONES if x[0] != "v"])
def test_half_precision_training(case, cuda, classes):
    from pointcept.models import build_model

    if BACKBONES[case]["type"] not in classes:
        pytest.skip("this version lacks the model")
    said = []
    for model in both(build_model, BACKBONES[case]):
        seed(2)
        with torch.autocast("cuda"):
            said.append(summary(model.cuda()(batch_of(cuda))))
    for key, expected in said[0].items():
        share = 0.05 if "feat" in key else 1e-5
        assert (
            said[1][key].float() - expected.float()
        ).norm() <= share * expected.float().norm(), key


def scene(points=3000):
    draw = np.random.default_rng(0)
    sample = dict(
        coord=draw.random((points, 3)) * [3, 2, 0.02] - 1, normal=draw.random((points, 3))
    )
    sample |= dict(color=draw.integers(256, size=(points, 3)), strength=draw.random((points, 1)))
    sample["color"][:20] = sample["color"][:20, :1]
    labels = dict(segment=draw.integers(-1, 8, points), instance=draw.integers(-1, 30, points))
    return {key: x.astype("f4") for key, x in sample.items()} | labels | dict(name="scene")


def assert_same(actual, expected, path="sample"):
    assert type(actual) is type(expected), path
    if isinstance(expected, (dict, list)):
        assert len(actual) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, (np.ndarray, torch.Tensor)):
        near = 1e-3 if "color" in path else 2e-6
        assert_close(actual, expected, rtol=1e-6, atol=near, msg=lambda text: f"{path}: {text}")
    else:
        assert actual == expected, path


def compare_pipelines(pipeline, sample, seeds=range(6)):
    """The two jitters get the noise that Pointcept's draw."""
    from pointcept.datasets.transform import Compose

    theirs, ours = both(Compose, pipeline)
    assert any(isinstance(x, Takeover) for x in ours.transforms)
    for number in seeds:
        results = []
        for transform in (ours, theirs):
            seed(number)
            with (
                mock.patch.object(
                    _transforms, "normal_noise", lambda n, x: np.random.randn(n, 3) * x
                ),
                mock.patch.object(np, "in1d", np.isin, create=True),
            ):
                results.append(
                    [transform(copy.deepcopy(sample)), random.random(), np.random.rand()]
                )
        assert_same(*results)


GRID = dict(type="GridSample", grid_size=0.07)
EXTRAS = dict(return_inverse=True, return_grid_coord=True, return_min_coord=True)
TRANSFORMS = [
    *(dict(type=x) for x in ("CenterShift", "RandomDropout", "RandomJitter", "ElasticDistortion")),
    *(dict(type=x) for x in ("ChromaticTranslation", "ChromaticJitter", "InstanceParser")),
    *(dict(type="RandomRotate", axis=axis) for axis in "xyz"),
    dict(type="CenterShift", apply_z=False),
    dict(type="RandomRotateTargetAngle", center=[1, 0, 2]),
    dict(type="ChromaticAutoContrast", p=0.8),
    dict(type="RandomColorJitter", brightness=0.4, saturation=0.2, hue=0.5),
    dict(type="InstanceParser", segment_ignore_index=range(-1, 8)),
    GRID,
    GRID | EXTRAS,
    GRID | EXTRAS | dict(mode="test"),
    GRID | dict(hash_type="ravel", grid_size=[0.1, 0.2, 0.01]),
    GRID | dict(return_displacement=True),
    dict(type="SphereCrop", point_max=1000),
    dict(type="SphereCrop", sample_rate=0.6, mode="center"),
    dict(type="MultiViewGenerator", view_keys=("coord", "color"), local_view_num=12),
]


@pytest.mark.parametrize("variant", ["float32", "float64", "strided", "labelled", "one_point"])
@pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda x: x["type"])
def test_transforms(transform, variant):
    sample = scene(1 if variant == "one_point" else 3000)
    if variant == "float64":
        sample |= {key: sample[key].astype("f8") for key in ("coord", "color")}
    if variant == "strided":
        sample["coord"] = np.asfortranarray(sample["coord"])
    if variant == "labelled":
        sample["sampled_index"] = np.arange(5, 3000, 100)
    if variant == "one_point" and transform["type"] == "MultiViewGenerator":
        pytest.skip("Pointcept's own fails")
    compare_pipelines([transform], sample)


@pytest.mark.parametrize(
    "name",
    [
        "scannet/semseg-pt-v3m1-0-base",
        "nuscenes/semseg-pt-v3m1-0-base",
        "sonata/pretrain-sonata-v1m1-0-base",
        "sonata/semseg-sonata-v1m1-0c-scannet-ft",
        "sonata/insseg-sonata-v1m1-0c-scannet-pg-ft",
    ],
)
def test_stock_pipelines(name):
    data = config(name).data.train
    compare_pipelines(data.get("datasets", [data])[0]["transform"], scene(), range(4))


@pytest.mark.parametrize(
    "name", ["scannet/semseg-pt-v3m1-0-base", "sonata/semseg-sonata-v1m1-0c-scannet-ft"]
)
def test_the_tester_gives_its_model_the_same_fragments(name, device, tmp_path):
    from pointcept.engines.test import TESTERS

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the tester would use the GPU")
    (folder := tmp_path / "val" / "scene").mkdir(parents=True)
    sample = scene()
    for key in ("coord", "color", "normal", "segment"):
        np.save(folder / key.replace("segment", "segment20"), sample[key])
    settings, given, predictions = config(name), [], []
    settings.data.test.data_root, settings.batch_size_test_per_gpu = str(tmp_path), 1

    class Model(torch.nn.Module):
        def forward(self, batch):
            given[-1].append(dict(batch))
            return dict(seg_logits=batch["feat"][:, -6:] + batch["coord"].repeat(1, 2))

    settings.data.num_classes = 6
    for way in (without_plug_in, nullcontext):
        settings.save_path = tempfile.mkdtemp(dir=tmp_path)
        seed(0), given.append([])
        with way():
            tester = TESTERS.build(dict(type="SemSegTester", cfg=settings, model=Model()))
        tester.test()
        predictions.append(np.load(Path(settings.save_path, "result", "scene_pred.npy")))
    assert isinstance(tester.test_loader.dataset[0]["fragment_list"], _fragments.Fragments)
    assert len(given[0]) > 13
    assert_same(*given), assert_same(*predictions)


if __name__ == "__main__":
    for name, kind in registries(sys.argv[1]).items():
        if name in _known.FINGERPRINTS:
            print(name, fingerprint(kind))
