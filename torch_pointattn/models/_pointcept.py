"""Build a model from the arguments of Pointcept's constructor."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch_pointattn.models._blocks import Jitter
from torch_pointattn.models._levels import CURVES
from torch_pointattn.models._ptv3 import LitePT, PointTransformerV3, Sonata, Stage, Utonia

# Each original's arguments, with its defaults.
_COMMON: dict[str, Any] = dict(
    in_channels=6,
    order=CURVES[:2],
    stride=(2, 2, 2, 2),
    enc_depths=(2, 2, 2, 6, 2),
    enc_channels=(32, 64, 128, 256, 512),
    enc_num_head=(2, 4, 8, 16, 32),
    enc_patch_size=(48,) * 5,
    dec_depths=(2, 2, 2, 2),
    dec_channels=(64, 64, 128, 256),
    dec_num_head=(4, 4, 8, 16),
    dec_patch_size=(48,) * 4,
    mlp_ratio=4,
    qkv_bias=True,
    qk_scale=None,
    attn_drop=0.0,
    proj_drop=0.0,
    drop_path=0.3,
    pre_norm=True,
    shuffle_orders=True,
    enc_mode=False,
    cls_mode=False,
)
_FLASH = dict(enable_rpe=False, enable_flash=True, upcast_attention=False, upcast_softmax=False)
_M1 = _COMMON | _FLASH | dict(pdnorm_bn=False, pdnorm_ln=False)
_M1 |= dict.fromkeys(f"pdnorm_{x}" for x in ("decouple", "adaptive", "affine", "conditions"))
_M2 = (
    _COMMON
    | _FLASH
    | dict(layer_scale=None, traceable=False, mask_token=False, freeze_encoder=False)
)
_M3 = _M2 | dict(rope_base=10000, dec_rope_enable=True)
_M3 |= dict(shift_coords=None, jitter_coords=None, rescale_coords=None)
_LITE = _COMMON | dict(
    in_channels=4,
    order=CURVES,
    enc_channels=(36, 72, 144, 252, 504),
    enc_num_head=(2, 4, 8, 14, 28),
    enc_patch_size=(1024,) * 5,
    enc_conv=(True, True, True, False, False),
    enc_attn=(False, False, False, True, True),
    enc_rope_freq=(100.0,) * 5,
    dec_depths=(0, 0, 0, 0),
    dec_channels=(72, 72, 144, 252),
    dec_num_head=(4, 4, 8, 14),
    dec_patch_size=(1024,) * 4,
    dec_conv=(False,) * 4,
    dec_attn=(False,) * 4,
    dec_rope_freq=(100.0,) * 4,
)
_MODELS: dict[str, tuple[type[PointTransformerV3], dict[str, Any]]] = {
    "PT-v3m1": (PointTransformerV3, _M1),
    "PT-v3m1-v1.5.1": (PointTransformerV3, _M1),
    "PT-v3m2": (Sonata, _M2),
    "PT-v3m3": (Utonia, _M3),
    "LitePT-v1": (LitePT, _LITE),
}
_FIXED = dict(attn_drop=0, proj_drop=0, pre_norm=True, pdnorm_bn=False, pdnorm_ln=False)


def _refuse(complaint: str) -> NoReturn:
    raise ValueError(f"from_pointcept: {complaint}")


def _stages(config: Mapping[str, Any], side: str, count: int) -> list[Stage]:
    def each(name: str, default: Any = None) -> list[Any]:
        values = list(config.get(f"{side}_{name}", [default] * count))
        if len(values) != count:
            _refuse(f"{side}_{name} must have {count} entries to match stride, got {values}")
        return values

    base = config.get("rope_base") if side == "enc" or config.get("dec_rope_enable") else None
    heads = [n * attends for n, attends in zip(each("num_head"), each("attn", True), strict=True)]
    fields = each("patch_size"), each("conv", True), each("rope_freq", base)
    return [*map(Stage, each("channels"), each("depths"), heads, *fields)]


def from_pointcept(name: str, config: Mapping[str, Any] | None = None) -> PointTransformerV3:
    """Build the model that Pointcept registers under ``name``. It loads that model's state dict.

    Args:
        name: ``"PT-v3m1"``; ``"PT-v3m1-v1.5.1"`` for the released weights of Point Transformer v3;
            ``"PT-v3m2"`` for Sonata and Concerto; ``"PT-v3m3"`` for Utonia; or ``"LitePT-v1"``.
        config: the arguments of the original's constructor. One that is not supported is refused.

    Example:
        >>> from_pointcept("LitePT-v1", dict(in_channels=6)).out_channels
        72
    """
    if name not in _MODELS:
        _refuse(f"name must be one of {', '.join(_MODELS)}, got {name!r}")
    (model_type, defaults), given = _MODELS[name], dict(config or {})
    if (registered := given.pop("type", name)) not in (name, name.removesuffix("-v1.5.1")):
        _refuse(f"type must be {name!r} like name, got {registered!r}")
    if unknown := sorted(given.keys() - defaults.keys()):
        _refuse(f"{name} has no argument {', '.join(unknown)}")
    x = defaults | given
    for argument, value in _FIXED.items():
        if x.get(argument, value) != value:
            _refuse(f"{argument} is supported only as {value}, got {x[argument]}")
    if any(stride != 2 for stride in x["stride"]):
        _refuse(f"stride is supported only as 2 at every level, got {x['stride']}")

    levels = len(x["stride"]) + 1
    shift, *factors = (x.get(f"{kind}_coords") or 0 for kind in ("shift", "jitter", "rescale"))
    jitter = Jitter(max(shift, 0), *(max(factor, 1) for factor in factors))
    model = model_type(
        x["in_channels"],
        _stages(x, "enc", levels),
        () if x["enc_mode"] or x["cls_mode"] else _stages(x, "dec", levels - 1),
        curves=[x["order"]] if isinstance(x["order"], str) else x["order"],
        shuffle_curves=x["shuffle_orders"],
        drop_path=x["drop_path"],
        mlp_ratio=x["mlp_ratio"],
        layer_scale=x.get("layer_scale"),
        mask_token=x.get("mask_token", False),
        jitter=None if jitter == Jitter() else jitter,
        as_released=name.endswith("v1.5.1"),
        qkv_bias=x["qkv_bias"],
        scale=x["qk_scale"] or None,
        enable_rpe=x.get("enable_rpe", False),
        shrink_patch=not x.get("enable_flash", True),
    )
    for part in (model.embedding, model.enc):
        part.requires_grad_(not x.get("freeze_encoder"))
    return model
