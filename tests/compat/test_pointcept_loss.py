"""``lovasz_softmax`` against the definition of its extension, and the plug-in's cross-entropy."""

import pytest
import torch
from torch.testing import assert_close

import torch_pointattn as pa
from torch_pointattn.compat.pointcept._loss import CrossEntropyLoss
from torch_pointattn.compat.pointcept._takeover import take_over


def by_definition(logits, labels):
    """Integrate 1 - IoU over the threshold above which a point counts as wrong."""
    shares, labels = logits[labels >= 0].softmax(1), labels[labels >= 0]
    losses = []
    for c in labels.unique():
        errors, order = ((labels == c).double() - shares[:, c]).abs().sort(descending=True)
        is_member = (labels == c)[order]
        is_wrong = torch.ones(len(order), len(order), device=labels.device).tril().bool()
        shared, either = (is_member & ~is_wrong).sum(1), (is_member | is_wrong).sum(1)
        widths = errors - torch.cat([errors[1:], errors.new_zeros(1)])
        losses.append((widths * (1 - shared.double() / either)).sum())
    return torch.stack(losses).mean()


def inputs(points, classes, device):
    torch.manual_seed(0)
    labels = torch.randint(-1, classes - 1, (points,), device=device).clamp(min=-1 + (points == 1))
    return torch.randn(points, classes, dtype=torch.float64, device=device).requires_grad_(), labels


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("points", "classes"), [(1, 3), (300, 20), (150, 200)])
def test_values_and_gradients(points, classes, dtype, device):
    logits, labels = inputs(points, classes, device)
    ours = pa.lovasz_softmax(logits.to(dtype), labels, ignore_index=-1)
    results = ([x, *torch.autograd.grad(x, logits)] for x in (ours, by_definition(logits, labels)))
    assert ours.dtype == dtype
    assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-8)


def test_half_types_and_an_ignored_class(device):
    logits, labels = inputs(100, 5, device)
    logits, labels = logits.bfloat16(), labels.clamp(min=0)
    expected = by_definition(logits.double(), labels.where(labels != 2, -1)).float()
    with torch.autocast(device):
        assert_close(pa.lovasz_softmax(logits, labels.int(), ignore_index=2), expected)


@pytest.mark.parametrize("points", [0, 4])
def test_no_point_counts(points, device):
    logits = torch.randn(points, 3, device=device, requires_grad=True)
    loss = pa.lovasz_softmax(logits, torch.full((points,), -100, device=device))
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


def test_second_derivatives_and_tracing():
    logits, labels = inputs(12, 4, "cpu")

    def loss(x):
        return pa.lovasz_softmax(x, labels, ignore_index=-1)

    assert torch.autograd.gradgradcheck(loss, logits)
    assert_close(torch.func.grad(loss)(logits), torch.autograd.grad(loss(logits), logits)[0])
    assert_close(torch.compile(loss, backend="eager", fullgraph=True)(logits), loss(logits))


def test_no_wait(cuda):
    logits, labels = inputs(5000, 40, cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pa.lovasz_softmax(logits, labels, ignore_index=-1).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (torch.ones(2), [0, 1], r"logits must have shape \(N, C\)"),
        (torch.ones(2, 3).long(), [0, 1], "logits must be floating point"),
        (torch.ones(2, 3), [0], r"labels must have shape \(2,\)"),
        (torch.ones(2, 3), [0.0, 1.0], "labels must be integers"),
        (torch.ones(2, 3), [0, 3], r"labels must be in \[0, 3\) or the ignore_index -100"),
        (torch.ones(2, 3), [0, -1], r"labels must be in \[0, 3\)"),
    ],
)
def test_bad_inputs(logits, labels, message):
    with pytest.raises(RuntimeError, match=f"lovasz_softmax: {message}"):
        pa.lovasz_softmax(logits, torch.tensor(labels))


class Weighted(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.loss, self.loss_weight = torch.nn.CrossEntropyLoss(ignore_index=-1, **options), 0.5

    def forward(self, pred, target):
        return self.loss(pred, target) * self.loss_weight


@pytest.mark.parametrize("labels", ["some ignored", "all ignored"])
@pytest.mark.parametrize(
    "options",
    [{}, dict(label_smoothing=0.1), dict(reduction="sum"), dict(weight=torch.arange(5.0))],
    ids=str,
)
def test_cross_entropy_is_pytorchs(options, labels, device):
    logits, target = inputs(300, 5, device)
    target, results = target if labels == "some ignored" else target.clamp(max=-1), []
    for loss in (take_over(Weighted(**options), CrossEntropyLoss), Weighted(**options)):
        value = loss.to(device)(logits.float(), target)
        results.append((value, *torch.autograd.grad(value, logits)))
    assert_close(*results, rtol=1e-5, atol=1e-7, equal_nan=True)


def test_cross_entropy_of_many_half_logits(device):
    logits, target = inputs(70_000, 5, device)
    ours = take_over(Weighted(), CrossEntropyLoss)(logits.half(), target)
    assert_close(ours, Weighted()(logits, target).half())
