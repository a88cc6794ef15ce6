"""pointops2. Everything in its ``pointops`` and ``pointops2_cuda`` is also an attribute here."""

from torch_pointattn.compat.pointops2 import pointops, pointops2, pointops_ablation  # noqa: F401
from torch_pointattn.compat.pointops2.pointops import *  # noqa: F403
from torch_pointattn.compat.pointops2.pointops2_cuda import (  # noqa: F401
    attention_step2_with_rel_pos_value_backward_cuda_v2,
    attention_step2_with_rel_pos_value_forward_cuda_v2,
    dot_prod_with_idx_backward_cuda_v3,
    dot_prod_with_idx_forward_cuda,
    dot_prod_with_idx_forward_cuda_v3,
)
