"""PyTorch's private APIs, to check on an upgrade. `training/recorded/` names ATen operators too."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as _TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

BatchNorm = _BatchNorm
TorchDispatchMode = _TorchDispatchMode


def in_backward() -> bool:
    """True while activation checkpointing runs a forward pass again."""
    return backward_number() != -1


def backward_number() -> int:
    """Differs from one backward pass to the next."""
    return torch._C._current_graph_task_id()


def backward_roots() -> list[Any]:
    """The nodes from which the running backward pass has started.

    Autograd does not tell a hook, so they are read from the waiting call of `backward` or `grad`.
    On a GPU, hooks run in another thread than that call.
    """

    def roots_in(frame: FrameType | None) -> list[Any]:
        while frame and frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
            frame = frame.f_back
        roots = frame.f_locals["t_outputs"] if frame else ()
        nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
        return [node for node in nodes if node is not None]

    if own := roots_in(sys._getframe()):
        return own
    others = (f for thread, f in sys._current_frames().items() if thread != threading.get_ident())
    return [root for frame in others for root in roots_in(frame)]


def serial_number(node: Any) -> int:
    """Autograd numbers its nodes as it makes them. That of a leaf is above all others."""
    return node._sequence_nr()


def next_serial_number() -> int:
    return torch.autograd._get_sequence_nr()


def in_transform() -> bool:
    """True under `vmap`, `grad` and the rest of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """True inside `forward_ad.dual_level()`."""
    return torch.autograd.forward_ad._current_level >= 0


def unrecorded() -> AbstractContextManager[Any]:
    """Operations inside are hidden from `make_fx`, and from any other dispatch mode."""
    return _disable_current_modes()


def without_autograd() -> AbstractContextManager[Any]:
    """As quick as `inference_mode`, and its results are ordinary tensors."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def checkpoint_in_force() -> tuple[object, bool]:
    """Differs within each activation checkpoint, of either kind, from what it is around it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    ours = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return hooks[0] if ours else None, in_function


def output_shape(node: Any) -> tuple[int, ...]:
    """Of the first tensor that an autograd node's operation gave."""
    return tuple(node._input_metadata[0].shape)


def selected_index(node: Any) -> int | None:
    """Which entry an autograd node of `select` took."""
    return getattr(node, "_saved_index", None) if node.name() == "SelectBackward0" else None


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that see this thread's calls."""
    return torch.overrides._get_current_function_mode_stack()


def unseen_by_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place."""
    return tensor._version


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own, without evaluating any that is computed."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, as a live dict."""
    return module._buffers


def pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live dicts of the hooks before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def is_sharded(module: nn.Module) -> bool:
    """Both generations of FSDP mark the modules that they manage."""
    return "_is_fsdp_managed_module" in vars(module)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return _pytree.tree_map_only(Tensor, change, value)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    return _pytree.tree_map(change, value)


def leaves_of(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def convolve(convolution: Any, inputs: Tensor, weight: Tensor) -> Tensor:
    return convolution._conv_forward(inputs, weight, None)


def padding_of(convolution: Any) -> list[int]:
    """In the form that `F.pad` takes."""
    return convolution._reversed_padding_repeated_twice


def keep_compiled_graphs_reusable() -> None:
    """K-FAC makes two backward passes, and by default the first would free what both need."""
    from torch._functorch import config

    config.donated_buffer = False


@torch.no_grad()
def fused_adam(group: dict[str, Any], weights: list[Tensor], states: list[dict[str, Any]]) -> None:
    """The kernel of `Adam(fused=True)` and `AdamW`, for weights on the CPU that have a state."""
    means, squares, steps = ([it[k] for it in states] for k in ("exp_avg", "exp_avg_sq", "step"))
    torch._foreach_add_(steps, torch.ones(()), alpha=1)
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    gradients: list[Any] = [weight.grad for weight in weights]
    beta1, beta2 = group["betas"]
    kernel(weights, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)


CPU_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def has_wide_onednn() -> bool:
    """Only with AVX-512 does oneDNN take float32 products, and is its tanh the quicker one."""
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and torch.backends.mkldnn.is_available()


def without_onednn(operation: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Calls the operation. `mkldnn.flags` would take as long as a small kernel."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return operation(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def in_dispatch_mode() -> bool:
    """True while this thread's operations are recorded or counted."""
    return torch._C._len_torch_dispatch_stack() > 0


def quiet_vmap() -> None:
    """It warns of each operator that it runs in a loop, and from C++, past Python's filters."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]


def compile_graph(module: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """Inductor alone: `torch.compile` would check its guards in every step."""
    from torch import _inductor

    return _inductor.compile(module, [*inputs])


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def writes_in_place(operator: Any) -> bool:
    """Batch norm changes its statistics without saying so."""
    schema = getattr(operator, "_schema", None)
    return schema is not None and (schema.is_mutable or schema.name.endswith("batch_norm"))


def returns_alias(operator: Any) -> bool:
    schema = getattr(operator, "_schema", None)
    if schema is None:
        return False
    return "unsafe" in schema.name or any(result.alias_info for result in schema.returns)


def in_export() -> bool:
    """True while a copy of the model is being recorded, which will have none of its hooks."""
    # In torch 2.9 the public `is_exporting()` is also true under torch.compile.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()
