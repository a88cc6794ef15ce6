"""How the layers of ``nn`` and ``compat`` draw their parameters."""

from functools import partial

from torch import Tensor, nn


def reset_children(module: nn.Module) -> None:
    """Call ``reset_parameters`` of a module's children, also of those inside containers."""
    for child in module.children():
        getattr(child, "reset_parameters", partial(reset_children, child))()


def init_table(table: Tensor) -> Tensor:
    """Fill a position table as the original layers do."""
    return nn.init.trunc_normal_(table, std=0.02)
