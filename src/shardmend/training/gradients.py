"""Finds this rank's gradients, wherever the framework keeps them."""

from collections import defaultdict
from typing import Any

import torch

from shardmend.training import live

_DEEPSPEED_BUFFERS = ("grad_partitions_flat_buffer", "fp32_groups_gradients_flat", "averaged_gradients")


def local_gradients(parameters: list[Any], zero: Any) -> list[Any]:
    """Return this rank's gradients. `zero` is DeepSpeed's optimizer, which keeps them in its buffers, or None."""
    on_parameters = [live.local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    if zero is None:
        return [gradient._values() if gradient.is_sparse else gradient for gradient in on_parameters]
    offloaded = [
        flat.grad
        for flat in getattr(zero, "single_partition_of_fp32_groups", ())
        if getattr(zero, "cpu_offload", False)
    ]
    buffers = next((buffer for name in _DEEPSPEED_BUFFERS if (buffer := getattr(zero, name, None)) is not None), None)
    return on_parameters + [tensor for _, tensor in live.tensors_in([offloaded, buffers])]


def whole_gradient(parameter: Any) -> Any:
    """Gather a parameter's full gradient under DeepSpeed. Every rank has to call it."""
    from deepspeed.utils import safe_get_full_grad

    return safe_get_full_grad(parameter)


def norm_of(gradients: list[Any]) -> float:
    """Return the total L2 norm, which is infinite or NaN if any gradient is."""
    kinds: dict[object, list[Any]] = defaultdict(list)
    for gradient in gradients:
        if gradient.numel():
            kinds[gradient.device, gradient.dtype].append(gradient.detach())
    squares = 0.0
    for group in kinds.values():
        # The squares of fp16 overflow early.
        norms = (
            torch._foreach_norm(group, 2, torch.float32)
            if group[0].dtype == torch.float16
            else torch._foreach_norm(group)
        )
        squares += torch.stack(norms).float().square().sum().item()
    return float(squares**0.5)
