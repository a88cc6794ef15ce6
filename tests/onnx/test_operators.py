"""Users' own modules in ONNX Runtime: each operator's standard form, and what is refused."""

import pytest
import torch

import torch_pointattn as pa
from tests.helpers.models import voxel_batch
from tests.helpers.onnx_files import assert_like_eager, exported


class Function(torch.nn.Module):
    def __init__(self, function, **shapes):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.weights = torch.nn.ParameterDict({k: torch.randn(x) for k, x in shapes.items()})

    def forward(self, feat, xyz, ptr, voxels):
        return self.function(feat, xyz, ptr, voxels, **self.weights)


def pooling(feat, xyz, ptr, voxels):
    index = voxels[:, :2].clamp(max=feat.shape[0]) - 1
    graph, batch = pa.Graph.from_neighbors(index.int()), pa.batch_from_ptr(ptr, feat.shape[0])
    cells, holed = pa.voxel_windows(xyz, 0.3, ptr), feat.where(feat < 2.5, torch.nan)
    large = (voxels - 5) * 2**40 + voxels * 2**31 + 1
    return [
        [pa.pool(x, groups, kind) for kind in ("max", "min", "mean", "sum")]
        for x, groups in ((holed.view(-1, 2, 3), graph), (feat, ptr), (large, cells))
    ] + [
        pa.group(feat, index),
        pa.unpool(feat, graph, feat.shape[0]),
        pa.unpool(pa.pool(feat, cells, "max"), cells),
        pa.ptr_from_batch(batch.int(), ptr.shape[0] - 1),
        pa.ptr_from_offset(ptr[1:].int()),
    ]


def cells(feat, xyz, ptr, voxels):
    windows = [
        pa.voxel_windows(xyz - 3, (0.1, 0.2, 0.3), ptr, shift=0.5, bins=(3, 4, 5)),
        pa.voxel_windows(xyz, 0.07, origin=(0.5, 0, 9)),
        pa.voxel_windows(voxels - 2**40, 3, ptr, bins=3),
    ]
    priority = feat[:, 0].round().where(feat[:, 1] < 1, torch.nan)
    samples = pa.voxel_sample(xyz, 0.2, ptr, priority=priority)
    return windows, windows[0].cluster(), samples, pa.voxel_sample(xyz, 0.3, priority=voxels[:, 0])


def curves(feat, xyz, ptr, voxels):
    far = (xyz.double() * 2**21).long().clamp(max=2**21 - 1)
    return [
        [pa.curve_windows(far, None, 7, ptr, curve=curve) for curve in pa.nn.CURVES],
        pa.curve_windows(xyz, 0.03, 16, ptr, borrow=True),
        pa.curve_windows(voxels, None, 16, depth=6),
    ]


def convolution(feat, xyz, ptr, voxels, cube, slab, bias):
    slab_map = pa.submanifold_map(voxels.int() - 2**29, (5, 1, 3), ptr, dilation=(2, 1, 5))
    return (
        pa.sparse_conv(feat, cube, pa.submanifold_map(voxels - 5, 3)),
        pa.sparse_conv(feat, slab, slab_map, bias),
        slab_map.to_graph().index,
    )


def attention(feat, xyz, ptr, voxels, table, bias):
    x, windows = feat.view(-1, 2, 3), pa.voxel_windows(xyz, 0.6, ptr, bins=4)
    hidden = bias.masked_fill(bias < -0.5, -torch.inf)
    tables = dict(table_q=table, table_k=table.flip(0), table_v=table.flip(1), table_bias=hidden)
    clouds = pa.Windows(ptr, torch.arange(feat.shape[0]))
    others = pa.Windows(feat.shape[0] - ptr.flip(0), clouds.order)
    return (
        pa.window_attention(x, x, x, windows, **tables, scale=0.3),
        pa.window_attention(x, x[:, :1], x[:, 1:, :2], clouds, key_windows=others),
    )


def dense(feat, xyz, ptr, voxels, weight, row):
    noise, valid = xyz[:, 0], xyz[:, 1] > 0.3
    options = dict(residual=feat, noise=noise, drop_rate=0.4, activation="relu")
    return (
        pa.feed_forward(feat, weight, row, weight.T, norm="layer", **options),
        pa.linear_norm(feat, weight, norm_bias=row, valid=valid, norm="batch", **options),
        pa.linear_norm(feat, None, row, row, norm="none"),
        pa.rotary(feat.repeat(1, 4).view(-1, 2, 12), xyz.double(), row[:2], heads=1),
    )


def stock_operators(feat, xyz, ptr, voxels):
    index = (voxels[:, 0] // 4).int()
    sums = feat.new_zeros(3, 6).index_add(0, index, feat)
    grid = feat.new_zeros(3, 3, 6).index_put((index, -1 - index.flip(0)), feat, accumulate=True)
    return sums[index], grid[index, index.long()], feat.shape[0] * sums


def scattering(feat, xyz, ptr, voxels):
    index = (voxels[:, :1] // 4).expand(-1, 5)
    return [
        x.new_full((4, 6), 2).scatter_reduce(0, index, x, kind, include_self=with_self)
        for x in (feat.where(feat < 3, -torch.inf), (feat * 9).long())
        for kind in ("mean", "sum", "amax", "amin")
        for with_self in (False, True)
    ], feat.new_full((4, 6), 2).scatter_reduce(0, index, feat.sign(), "prod", include_self=False)


def large_keys(feat, xyz, ptr, voxels):
    keys = (voxels - 5) * (2**58 + 12345) + 1
    return [
        [x // by, x % by, x.fmod(by), *(x.div(by, rounding_mode=y) for y in ("floor", "trunc"))]
        for x in (keys, (keys >> 31).int())
        for by in (7, -7, voxels + 1)
    ], (keys.sum(1), (keys >> 16).sum(), (voxels + 40) ** 11, 2 ** (voxels + 50), keys.div(7))


def borders_of_cells(feat, xyz, ptr, voxels):
    """Millimetres lie on them, where a rounded quotient may be in the next cell."""
    xyz, order = (xyz * 1000 - 500).round() / 1000, voxels[:, 0].argsort(stable=True)
    return [[(xyz // by).long(), xyz % by, xyz.fmod(by)] for by in (0.02, -0.1)], (
        xyz.div(0.02, rounding_mode="trunc").long(),
        xyz // voxels,
        voxels // 2.5,
        [[x // (voxels + 1), x % (voxels + 1)] for x in (100, xyz.shape[0])],
        xyz.shape[0] // (xyz + 1),
        order,
        voxels.sort(dim=1, descending=True, stable=True)[1],
    )


CASES = [
    Function(pooling),
    Function(cells),
    Function(curves),
    Function(convolution, cube=(4, 3, 3, 3, 6), slab=(2, 5, 1, 3, 6), bias=2),
    Function(attention, table=(3, 5, 2, 3), bias=(3, 5, 2)),
    Function(dense, weight=(6, 6), row=6),
    Function(stock_operators),
    *map(Function, (scattering, large_keys, borders_of_cells)),
]


@pytest.mark.slow
@pytest.mark.parametrize("module", CASES, ids=lambda x: x.function.__name__)
def test_like_eager(module, tmp_path):
    run = exported(module, tmp_path / "a.onnx", *voxel_batch(30, 20))
    for sizes in ((0,), (1,), (5, 0, 300, 1), (3000,)):
        assert_like_eager(run, module, *voxel_batch(*sizes))


def test_sums_lose_nothing_on_several_threads(tmp_path):
    module = Function(lambda feat, xyz, ptr, i: xyz.new_zeros(11, 6).index_put((i,), feat, True))
    feat, xyz, ptr, voxels = voxel_batch(200_000)
    args = feat.abs().round(), xyz, ptr, voxels[:, 0]
    assert_like_eager(exported(module, tmp_path / "a.onnx", *args), module, *args)


def test_sorting_within_rows_when_there_are_none(tmp_path):
    def sorting(feat, xyz, ptr, voxels):
        return [[*x] for x in (feat.topk(2), feat.T.topk(3, 0, largest=False), xyz.sort())]

    run = exported(Function(sorting), tmp_path / "a.onnx", *voxel_batch(9))
    for count in (0, 1, 40):
        assert_like_eager(run, Function(sorting), *voxel_batch(count))


class Structures(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop = pa.nn.SparseConv(6, 4, 2, stride=2), torch.nn.Dropout()
        self.up = pa.nn.SparseConvTranspose(4, 3, 2).eval()

    def forward(self, x, down, *, factor):
        coarse = self.drop(self.conv(x, down))
        return {"coarse": coarse * factor, "fine": self.up(coarse, down), "same": x}


def test_structures_constants_and_modes(tmp_path):
    def inputs(*sizes):
        feat, _, ptr, voxels = voxel_batch(*sizes)
        return feat, pa.strided_map(voxels, 2, 2, ptr)[0]

    module = Structures()
    run = exported(module, tmp_path / "a.onnx", *inputs(40), factor=2)
    assert (module.drop.training, module.up.training) == (True, False)
    assert run.inputs[:3] == ["x", "down.order", "down.neighbors"]
    assert run.outputs == ["output['coarse']", "output['fine']", "output['same']"]
    assert_like_eager(run, module.eval(), *inputs(200, 9), factor=2)
    assert __file__.encode() not in (tmp_path / "a.onnx").read_bytes()


def test_other_branch_and_failed_check_stop_the_run(tmp_path):
    def branches(feat, xyz, ptr, voxels):
        n = feat.shape[0]
        is_usual = (
            ptr.shape[0] == 2 and n > 0 and n != 2 and (n - 7) // 3 % 4 < 3 and max(n, 3) < 40
        )
        return pa.nn.voxelize(xyz, 0.1) if is_usual else voxels

    run = exported(Function(branches), tmp_path / "a.onnx", *voxel_batch(9))
    for count in (1, 3, 7, 39):
        assert_like_eager(run, Function(branches), *voxel_batch(count))
    for sizes in ((0,), (2,), (6,), (16,), (43,), (4, 5)):
        with pytest.raises(Exception, match=r"must hold|invalid dimensions for input: ptr"):
            run(*voxel_batch(*sizes))
    feat, xyz, *rest = voxel_batch(9)
    with pytest.raises(Exception, match="xyz must be finite"):
        run(feat, xyz / 0, *rest)


def half_products(feat, *_):
    return torch.ops.torch_pointattn.feed_forward(
        feat, feat[:1].expand(6, 6), residual=feat, dtype="float16"
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, xyz, *__: pa.knn(xyz, 3), "no form in standard ONNX for knn;"),
        (lambda _, xyz, *__: pa.farthest_point_sample(xyz, count=2), "for farthest_point_sample"),
        (lambda *x: pa.submanifold_map(x[3], 3), "for result 2 of submanifold_map"),
        (lambda feat, _, ptr, __: pa.pool(feat.half(), ptr, "max"), "pool must have float32"),
        (half_products, "feed_forward must have float32"),
    ],
    ids=["knn", "sampling", "map", "half", "half products"],
)
def test_refusal_keeps_the_older_file(function, message, tmp_path):
    (path := tmp_path / "a.onnx").write_text("older")
    with pytest.raises(NotImplementedError, match=message):
        pa.onnx.export(Function(function), voxel_batch(9), path)
    assert path.read_text() == "older" and [*tmp_path.iterdir()] == [path]


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="example_inputs must be a tuple"):
        pa.onnx.export(torch.nn.ReLU(), torch.ones(3), tmp_path / "a.onnx")
    for path in ("a.pt", "absent/a.onnx"):
        with pytest.raises(ValueError, match=r"path must be an \.onnx file in a folder"):
            pa.onnx.export(torch.nn.ReLU(), (torch.ones(3),), tmp_path / path)
