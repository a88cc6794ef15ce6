"""The dense operators in stock PyTorch, for their higher derivatives. They compute in float32."""

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "gelu": functional.gelu}
_Optional = Tensor | None


def result_type(x: Tensor, residual: _Optional, widened: bool, name: str | None) -> torch.dtype:
    """Return the type of the products, unless a wider one is asked for or added."""
    dtype = x.dtype if name is None else getattr(torch, name)
    is_wide = widened or (residual is not None and residual.dtype != dtype)
    return torch.promote_types(dtype, torch.float32) if is_wide else dtype


def _linear(x: Tensor, weight: _Optional, bias: _Optional) -> Tensor:
    x = x if weight is None else x @ weight.to(x.dtype).T
    return x if bias is None else x + bias


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return (x - mean) * (variance.to(x.dtype) + eps).rsqrt()


def _layer_norm(x: Tensor, eps: float) -> Tensor:
    mean = x.mean(1, keepdim=True)
    return _normalised(x, mean, (x - mean).square().mean(1, keepdim=True), eps)


def moments_of(x: Tensor, valid: _Optional) -> Tensor:
    """Return the mean, the variance and the count of the valid rows, as ``(3, C)``."""

    def add_up(terms: Tensor) -> Tensor:
        return (terms if valid is None else terms.where(valid[:, None], 0)).sum(0)

    count = add_up(x.new_ones(x.shape[0], 1)).expand(x.shape[1])
    # The first mean has been rounded, and the second is that of what it missed.
    centre = add_up(x.detach()) / count.clamp(min=1)
    deviations = x - centre if valid is None else (x - centre).where(valid[:, None], 0)
    rest = deviations.sum(0) / count.clamp(min=1)
    variance = deviations.square().sum(0) / count.clamp(min=1) - rest.square()
    return torch.stack([centre + rest, variance.clamp(min=0), count])


def drop_path(x: Tensor, noise: _Optional, rate: float) -> Tensor:
    """Give zeros for the rows whose noise is below ``rate``, and keep the mean of all."""
    return x if noise is None else x * (noise.float() >= rate)[:, None] / (1 - rate)


def feed_forward(
    x: Tensor,
    weight: Tensor,
    bias: _Optional = None,
    hidden_weight: _Optional = None,
    hidden_bias: _Optional = None,
    norm_weight: _Optional = None,
    norm_bias: _Optional = None,
    residual: _Optional = None,
    noise: _Optional = None,
    drop_rate: float = 0.0,
    norm: str = "none",
    eps: float = 1e-5,
    activation: str = "none",
    dtype: str | None = None,
) -> Tensor:
    """The operator of this name."""
    h = x.to(result_type(x, None, True, dtype))
    h = _layer_norm(h, eps) if norm == "layer" else h
    h = _linear(h if norm_weight is None else h * norm_weight, None, norm_bias)
    h = _ACTIVATIONS[activation](_linear(h, hidden_weight, hidden_bias))
    h = drop_path(_linear(h, weight, bias), noise, drop_rate)
    return _linear(h, None, residual).to(result_type(x, residual, False, dtype))


def linear_norm(
    x: Tensor,
    weight: _Optional = None,
    bias: _Optional = None,
    norm_weight: _Optional = None,
    norm_bias: _Optional = None,
    residual: _Optional = None,
    mean: _Optional = None,
    variance: _Optional = None,
    noise: _Optional = None,
    valid: _Optional = None,
    drop_rate: float = 0.0,
    norm: str = "layer",
    eps: float = 1e-5,
    activation: str = "none",
    widened: bool = False,
    dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The operator of this name."""
    h = _linear(x.to(result_type(x, None, True, dtype)), weight, bias)
    moments = h.new_empty(0, h.shape[1])
    if norm == "batch" and mean is None:
        moments = moments_of(h, valid)
        mean, variance = moments[0], moments[1]
    if mean is not None and variance is not None:
        h = _normalised(h, mean, variance, eps)
    h = _layer_norm(h, eps) if norm == "layer" else h
    h = _linear(h if norm_weight is None else h * norm_weight, None, norm_bias)
    h = drop_path(h if valid is None else h.where(valid[:, None], 0), noise, drop_rate)
    out = _ACTIVATIONS[activation](_linear(h, None, residual))
    return out.to(result_type(x, residual, widened, dtype)), moments.detach()
