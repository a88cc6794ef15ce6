"""When a replay can stand for a call of a model, and all that it then depends on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn import nn as ours
from torch_pointattn._torch_internals import is_transformed
from torch_pointattn._torch_internals.modules import Snapshot, children_of, is_intercepted, is_plain
from torch_pointattn.models import heads, litept, ptv1, ptv2, ptv3, sonata, utonia
from torch_pointattn.nn import _serialized, _unet, _vector
from torch_pointattn.nn._norm import BATCH_NORMS, peers_of
from torch_pointattn.ops._arguments import is_checked_on_host

# Each of these treats every row by itself, or knows which rows are padding. None waits for the GPU.
_KNOWN = {
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Dropout, nn.Linear, nn.LayerNorm, nn.RMSNorm),
    *(nn.GELU, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.ELU, nn.Mish, nn.Tanh, nn.Sigmoid, *BATCH_NORMS),
    *(
        ours.Fused,
        ours.DropPath,
        ours.LayerScale,
        ours.PDNorm,
        ours.PointNorm,
        ours.SubmanifoldConv,
    ),
    *(
        ours.PatchAttention,
        ours.RotaryPositions,
        _serialized.PositionBias,
        ours.StratifiedAttention,
    ),
    *(ours.PointTransformerLayer, ours.GroupedVectorAttention, _vector.GroupedLinear),
    *(
        kind
        for file in (ptv1, ptv2, ptv3, sonata, utonia, litept, _unet)
        for kind in vars(file).values()
        if isinstance(kind, type) and kind.__module__ == file.__name__
    ),
    heads.Segmentor,
}
_CONSTANTS = {bool, int, float, str, tuple, type(None)}


def doubt_about_call(feat: Tensor, options: dict[str, Any]) -> str | None:
    """Return why this call cannot be replayed, if it cannot."""
    if is_transformed() or is_intercepted() or not is_plain(feat):
        return "the call is under checkpointing, torch.func or another mode that watches operators"
    if torch.cuda.is_current_stream_capturing() or torch.is_anomaly_enabled():
        return "the call is being captured, or watched for anomalies"
    if is_checked_on_host(feat):
        return "TORCH_POINTATTN_CHECK makes the operators wait for the GPU"
    return "the call asks for levels" if options.get("return_levels") else None


def _doubt_about_layers(model: nn.Module, layers: Sequence[nn.Module]) -> str | None:
    for layer in layers:
        if not ours.is_unedited(layer, _KNOWN):
            known = type(layer) in _KNOWN
            doubt = (
                "has a hook, or other code of its own" if known else "is of a class unknown to it"
            )
        elif isinstance(layer, BATCH_NORMS) and peers_of(layer)[0]:
            doubt = "is synchronised, and processes would record at different steps"
        elif isinstance(layer, nn.Dropout) and layer.training and layer.p > 0:
            doubt = "would draw other numbers for a padded batch"
        elif isinstance(layer, ptv1.Summary) and _has_batch_norm(layer.linear2):
            doubt = "takes statistics over the clouds, of which padding adds some"
        else:
            continue
        name = next(name for name, part in model.named_modules() if part is layer)
        return f"{name or 'the model'} ({type(layer).__name__}) {doubt}"
    return None


def _has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(part, BATCH_NORMS) for part in module.modules())


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.requires_grad
    return repr(value) if isinstance(value, (list, dict, set)) else value


class Inspection(Snapshot):
    """What a replay must know of a model. It serves while it ``is_of`` that model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._doubt, settings = _doubt_about_layers(model, self.layers), self.settings()
        self._may_synchronise = [x for x in self.layers if isinstance(x, nn.SyncBatchNorm)]
        self._parameters = [*dict.fromkeys(x for x in self.tensors if isinstance(x, nn.Parameter))]
        self._buffers = [x for x in self.tensors if not isinstance(x, nn.Parameter)]
        self._mutable = [x for x in settings if type(x) not in _CONSTANTS]
        self._constant: list[Any] = [
            (x, type(x), x.training, len(children_of(x))) for x in self.layers
        ]
        self._constant += [x if type(x) in _CONSTANTS else ... for x in settings]
        self._constant += filter(callable, self.class_members())

    def doubt(self) -> str | None:
        """Return why the model cannot be replayed as it is now, if it cannot."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in self._buffers):
            return "a buffer requires a gradient"
        return self._doubt or _doubt_about_layers(self.layers[0], self._may_synchronise)

    def leaves(self) -> list[Tensor]:
        """Return the parameters that get a gradient."""
        return [x for x in self._parameters if x.requires_grad] if torch.is_grad_enabled() else []

    def state(self) -> tuple[Any, ...]:
        """Return all that a recording depends on, except the values in the tensors."""
        tensors = [*map(Tensor.data_ptr, self.tensors)], [x.dtype for x in self.tensors]
        return self._constant, [*map(_frozen, self._mutable)], tensors, state_of_pytorch()


def state_of_pytorch() -> tuple[Any, ...]:
    """Return the switches that choose what the kernels compute."""
    products = torch.backends.cuda.matmul
    return (
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        products.fp32_precision,
        products.allow_fp16_reduced_precision_reduction,
        products.allow_bf16_reduced_precision_reduction,
        products.allow_fp16_accumulation,
    )
