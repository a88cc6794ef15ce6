"""A short list of calls that reaches every kernel. The sanitizers run it (see the Makefile)."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import bfloat16, float16, float32, float64

import torch_pointattn as pa
from tests.helpers.assertions import check
from tests.helpers.dispatch import WideProducts
from tests.helpers.kernels import KERNELS, watch
from tests.helpers.models import small_ptv3, voxel_batch
from tests.helpers.process import ROOT
from tests.helpers.samples import SAMPLES, assert_matches
from tests.helpers.vector import assert_layer_matches
from torch_pointattn.testing.compare import identical, output_and_gradients
from torch_pointattn.testing.inputs import GEOMETRY, OPERATORS, draw_clouds

_PLAIN = SAMPLES["neighbor_attention", "plain"]
_CLUSTERED = replace(_PLAIN.sizes, queries=9000, keys=9000, edges=2**18 + 9, heads=4, channels=64)


def _values(sample, dtype, device):
    args = sample.arguments(device, dtype)
    assert_matches(output_and_gradients(sample.function, args), sample.expected(args), dtype)


def _geometry(name, device):
    xyz, ptr = draw_clouds(70, 0, 1300)
    actual = GEOMETRY[name](getattr(pa, name), xyz.to(device), ptr.to(device))
    assert identical(actual, GEOMETRY[name](getattr(pa.reference, name), xyz, ptr))


def _ball_query(device):
    xyz, ptr = draw_clouds(70, 300)
    query = partial(pa.compat.pointops.ball_query, 8, 0.2, 0.0)
    assert identical(query(xyz.to(device), ptr[1:].to(device)), query(xyz, ptr[1:]))


def _wide_search(device):
    xyz, ptr = draw_clouds(70, 300)
    wide = torch.cat([xyz, xyz.square()], 1)
    check("knn", device, wide, 40, ptr)
    check("knn", device, xyz, 5, ptr, exclude_self=True)
    check("farthest_point_sample", device, wide, ptr, count=9, start=ptr[1:] - 1)
    check("radius_graph", device, wide, 1.5, ptr, max_neighbors=280)


def _vector_attention(dtype, device):
    with WideProducts():
        for name in ("v1", "v2m1"):
            assert_layer_matches(name, device, dtype)


def _voxel_model(device):
    torch.manual_seed(0)
    model, (feat, xyz, ptr, voxels) = small_ptv3("PT-v3m1"), voxel_batch(700, 0, 90)
    expected = model(feat, xyz, ptr, voxels=voxels)
    actual = model.to(device)(*(x.to(device) for x in (feat, xyz, ptr)), voxels=voxels.to(device))
    assert_matches([actual], [expected], float32)
    actual.sum().backward()


def _integers(device):
    x = torch.arange(-900, 900).view(600, 3)
    check("pool", device, x, torch.tensor([0, 9, 600]), "mean")
    check("group", device, x, torch.tensor([[5, -1]]))


_SAMPLES = [
    *((name, "typical", dtype) for name in OPERATORS for dtype in (float32, bfloat16)),
    *(("neighbor_attention", name, float32) for name in ("plain", "long_rows", "popular_key")),
    *(
        ("neighbor_attention", name, float16)
        for name in ("cubic", "table_2x64x16", "table_3x64x96", "table_2x5000x16")
    ),
    *(("window_attention", "cubic", dtype) for dtype in (float32, float16, float64)),
    *(("window_attention", f"mixed_bias_{channels}", bfloat16) for channels in (16, 32, 64)),
    *(("window_attention", "mixed_tables_64", dtype) for dtype in (float32, float16)),
    ("window_attention", "table_2x5000", float32),
    *(("window_attention", name, bfloat16) for name in ("cubic_spans", "long_tables", "six_axes")),
    *(("window_attention", f"cross_borrowed_{kind}", float16) for kind in ("plain", "tables")),
    *(("window_attention", "packed_patches", dtype) for dtype in (float16, float32)),
    *(("window_attention", name, float16) for name in ("large_plain_16", "wide_plain")),
    *(("window_attention", f"fed_plain_{channels}", bfloat16) for channels in (16, 64)),
    *(("sparse_conv", name, float16) for name in ("stem", "width_36", "width_200", "strided_3")),
    *(("sparse_conv", "transposed_2", dtype) for dtype in (float32, float64)),
    *(("feed_forward", f"width_{width}", float16) for width in (7, 32, 36, 64, 66)),
    ("feed_forward", "width_300", bfloat16),
    *(("feed_forward", f"projection_{width}", bfloat16) for width in (32, 54)),
    *(("linear_norm", name, float32) for name in ("batch_7", "batch_300")),
    *(("linear_norm", name, float32) for name in ("long_rows", "longer_rows")),
    ("edge_softmax", "one_long_row", float32),
    ("pool", "long_rows", float32),
    ("pool", "max_one_long_row", float16),
]
CALLS = {
    **{"-".join(map(str, row)): partial(_values, SAMPLES[row[:2]], row[2]) for row in _SAMPLES},
    **{name: partial(_geometry, name) for name in GEOMETRY},
    "ball_query": _ball_query,
    "wide_search": _wide_search,
    **{f"vector_attention-{x}": partial(_vector_attention, x) for x in (float32, bfloat16)},
    "integers": _integers,
    "voxel_model": _voxel_model,
    "clustered_rows": partial(_values, replace(_PLAIN, sizes=_CLUSTERED), float32),
}


@pytest.mark.parametrize("name", CALLS)
def test_call(name, device, either_mode):
    CALLS[name](device)


def _kernel_names():
    sources = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*.cu*"))
    names = re.findall(r"__global__[^;{]*?(\w+_kernel)\(", sources)
    assert len(names) == sources.count("__global__")
    return names


def test_no_two_cuda_kernels_share_a_name():
    names = _kernel_names()
    assert sorted(names) == sorted(set(names))


def test_the_list_reaches_every_cuda_kernel(cuda, request):
    kernels = set(_kernel_names())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        with watch() as choices:
            for call in CALLS.values():
                call(cuda)
        request.getfixturevalue("deterministic")
        for call in CALLS.values():
            call(cuda)
    launched = " ".join({event.name for event in profile.events() if "pointattn" in event.name})
    assert kernels - set(re.findall(r"\w+_kernel", launched)) == {"marker_kernel"}  # It never runs.
    assert set(choices) == {name for names in KERNELS.values() for name in names}
