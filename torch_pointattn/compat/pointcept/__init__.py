"""Our models, loss and transforms under Pointcept's names. See ``docs/tutorials/pointcept.md``.

Pointcept builds all that a config names through ``Registry.build``. It goes on doing so, and what
it has built from unedited code is then taken over: it keeps its class as a base, and all its state.
"""

import gc
import os
from collections.abc import Callable, Container, Mapping
from functools import wraps
from typing import Any

from torch import nn

from torch_pointattn.compat.pointcept import _backbones, _known, _report
from torch_pointattn.compat.pointcept._fragments import cut_on_device
from torch_pointattn.compat.pointcept._loss import LOSSES
from torch_pointattn.compat.pointcept._optimizer import fused
from torch_pointattn.compat.pointcept._recognition import is_known
from torch_pointattn.compat.pointcept._takeover import UnservedError, take_over
from torch_pointattn.compat.pointcept._transforms import TRANSFORMS


def _recognised(built: Any, name: str, served: Container[str]) -> str:
    """Return our name for the code that something was built from."""
    if name not in served:
        raise UnservedError(_report.NO_VERSION)
    for known in (name, f"{name}-v1.5.1"):
        if is_known(type(built), known):
            return known
    raise UnservedError(f"its code, or code that it uses, is not that of {_known.VERSIONS}")


def _model(built: Any, name: str, config: Mapping[str, Any]) -> Any:
    backbones = [x for x in built.modules() if isinstance(x, _backbones.VoxelBackbone)]
    try:
        known = _recognised(built, name.removesuffix("-v1.5.1"), _known.FINGERPRINTS)
    except UnservedError:
        for backbone in backbones:
            backbone.has_known_caller = False
        raise
    if known in _backbones.BACKBONES:
        return _backbones.adopt(built, known, config)
    for backbone in backbones:
        backbone.has_known_caller = backbone.has_known_caller is not False
    raise UnservedError(_report.NO_VERSION)


def _loss(built: Any, name: str, config: Mapping[str, Any]) -> Any:
    ours = LOSSES[_recognised(built, name, LOSSES)]
    if obstacle := ours.obstacle(built):
        raise UnservedError(obstacle)
    return take_over(built, ours)


def _transform(built: Any, name: str, config: Mapping[str, Any]) -> Any:
    return take_over(built, TRANSFORMS[_recognised(built, name, TRANSFORMS)])


def _tester(built: Any, name: str, config: Mapping[str, Any]) -> Any:
    _recognised(built, name, ["SemSegTester"])
    if config.get("test_loader") is not None:
        raise UnservedError("it was given a loader, which others may use too")
    cut_on_device(built)
    return built


_REGISTRIES: dict[str, Callable[[Any, str, Mapping[str, Any]], Any]] = {
    "models": _model,
    "losses": _loss,
    "transforms": _transform,
    "optimizers": fused,
    "testers": _tester,
}


def _replaced(built: Any, registry: str, config: Mapping[str, Any]) -> Any:
    name = getattr(config["type"], "__name__", config["type"])
    if registry == "models" and not isinstance(built, nn.Module):
        return built
    try:
        built = _REGISTRIES[registry](built, name, config)
    except UnservedError as reason:
        if name == _backbones.RELEASED:
            raise ValueError(f"torch_pointattn cannot build {name}: {reason}") from None
        _report.left(name, str(reason))
    else:
        _report.replaced(name)
    return built


def plug_into(registry_type: Any) -> None:
    """Let every registry of Pointcept's class hand us what it builds."""
    theirs = registry_type.build
    if getattr(theirs, "is_plugged_in", False):
        return
    # A forked worker aborts if it collects CUDA objects that its parent has dropped.
    os.register_at_fork(after_in_child=gc.freeze)

    @wraps(theirs)
    def build(self: Any, cfg: Any, *args: Any, **options: Any) -> Any:
        if not (isinstance(cfg, Mapping) and "type" in cfg):
            return theirs(self, cfg, *args, **options)
        defaults = args[0] if args else options.get("default_args")
        config, asked = {**(defaults or {}), **cfg}, cfg
        if cfg["type"] == _backbones.RELEASED:
            asked = {**cfg, "type": "PT-v3m1"}
        built = theirs(self, asked, *args, **options)
        if self.name in _REGISTRIES:
            built = _replaced(built, self.name, config)
        if self.name in ("trainers", "testers"):
            _report.show()
        return built

    vars(build)["is_plugged_in"] = True
    registry_type.build = build
