"""Private names of Dynamo and Inductor."""

import operator
import sys
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv
_PRINTS_ALL_PATHS = torch.__version__ < "2.13"


def _lowered_graph() -> Any:
    """Return the graph that Inductor is lowering, or something without its attributes."""
    state = sys.modules.get("torch._inductor.virtualized")
    return state and state.V.graph


def _lower_without_printing(graph: Any) -> None:
    """Keep Inductor from describing the arguments of each operator that is new to it.

    It prints every path that leads to them, even if the log is off. Each residual doubles those.
    """
    if hasattr(graph, "call_function") and "call_function" not in vars(graph):
        from unittest.mock import patch

        brief = patch(
            "torch._inductor.exc.OperatorIssue.operator_str", staticmethod(lambda op, *_: f"  {op}")
        )
        graph.call_function = brief(graph.call_function)


def keep_out_of_cuda_graphs(reason: str) -> None:
    """Tell Inductor, which runs a fake as it lowers, neither to capture that graph nor to cut it.

    With the public ``cudagraph_unsafe`` tag it would record the parts between the waits again for
    every size, and PyTorch 2.11 gives wrong results for a ``cat`` of tensors from several parts.
    """
    graph = _lowered_graph()
    if getattr(graph, "disable_cudagraphs_reason", True) is None:
        graph.disable_cudagraphs_reason = reason
        graph.codegen = torch._inductor.config.patch("triton.cudagraphs", False)(graph.codegen)


def watch_tracing(op: OpOverload, library: torch.library.Library) -> None:
    """Have each graph in which Dynamo meets this operator compiled by a ``_CarefulBackend``.

    The operator's fake could not do that, since PyTorch skips it for the smallest constants.
    """

    def dispatch(mode: FakeTensorMode, *call: Any) -> Any:
        dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
        tracer = dynamo and getattr(dynamo.tls, "current_tx", None)
        if tracer and not isinstance(tracer.output.compiler_fn, _CarefulBackend):
            tracer.output.compiler_fn = _CarefulBackend(tracer.output.compiler_fn)
        if _PRINTS_ALL_PATHS:
            _lower_without_printing(_lowered_graph())
        return mode.__torch_dispatch__(*call)

    torch.library.register_torch_dispatch(op, FakeTensorMode, dispatch, lib=library)


class _CarefulBackend:
    """One graph's backend, which steers around two faults of PyTorch with symbolic numbers.

    Under DistributedDataParallel, Dynamo cuts a graph at the gradients' buckets, and fails if a
    symbol that crosses a cut later turns into a constant. So a graph with symbols stays whole.

    A float that goes into anything but arithmetic ends up as a constant in the compiled code.
    AOTAutograd's cache forgets that, and would run the code of one value for all later ones. So
    such a graph goes without that cache. Inductor's own cache, which saves more time, still serves.
    """

    def __init__(self, backend: Any) -> None:
        self._backend, self.__name__ = backend, getattr(backend, "__name__", "backend")

    def __call__(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        graphs = (x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule))
        nodes, backend = [node for graph in graphs for node in graph.nodes], self._backend
        if any(_holds(node, torch.SymInt, torch.SymFloat) for node in nodes):
            backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
        if not _has_float_to_fix(nodes):
            return backend(module, inputs)
        with torch._functorch.config.patch(
            enable_autograd_cache=False, enable_remote_autograd_cache=False
        ):
            return backend(module, inputs)


def _has_float_to_fix(nodes: list[torch.fx.Node]) -> bool:
    """A float that may change enters a graph through ``item``. Others come from sizes."""
    floats = [node for node in nodes if _holds(node, torch.SymFloat)]
    is_given = any(node.target == "item" for node in floats)
    return is_given and any(user.target not in _ARITHMETIC for x in floats for user in x.users)


def _holds(node: torch.fx.Node, *types: type) -> bool:
    return isinstance(node.meta.get("example_value"), types)
