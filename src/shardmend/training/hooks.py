"""Installs the read-only hooks through which a guard sees a model's inputs, outputs and timing."""

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch

from shardmend.findings.finding import Finding
from shardmend.training import batches, live
from shardmend.training.fault import TrainingFault
from shardmend.training.nan_localization import ForwardCall, autocast_on

_MAX_CALLS = 8


class _Hook:
    """A hook that records its own exceptions in `failures`, and is inactive in a copy or a pickle of the model."""

    def __init__(self, function: Callable[..., None] | None = None, failures: list[Exception] | None = None) -> None:
        self._function, self._failures = function, [] if failures is None else failures

    def __call__(self, *arguments: Any) -> None:
        if self._function is None or torch.compiler.is_compiling() or self._failures:
            return
        try:
            self._function(*arguments)
        except TrainingFault:
            raise
        except Exception as error:
            self._failures.append(error)

    def __reduce__(self) -> tuple[object, ...]:
        return _Hook, ()


def _known_argument_names(model: Any) -> list[str]:
    """Return the names of `forward`'s positional arguments, with an empty string for those of unknown meaning."""
    try:
        arguments = inspect.signature(live.unwrapped(model).forward).parameters.values()
    except (TypeError, ValueError):  # a scripted model has none
        return []
    names = [argument.name for argument in arguments if argument.kind is argument.POSITIONAL_OR_KEYWORD]
    return [name if name in ("input_ids", "labels") or "mask" in name or "bias" in name else "" for name in names]


def _outer_layers(model: Any) -> list[Any]:
    """Return the first and last layers. Those in torch's encoder layer are skipped: a hook turns off its fast path."""
    fused = {part for m in model.modules() if isinstance(m, torch.nn.TransformerEncoderLayer) for part in m.modules()}
    kinds = torch.nn.Linear, torch.nn.Conv2d, torch.nn.Embedding
    layers = [module for module in model.modules() if isinstance(module, kinds) and module not in fused]
    return layers[:1] + layers[1:][-1:]


class ModelHooks:
    """Records what the hooks see. `report` is called with findings that would crash the next forward pass."""

    def __init__(
        self, model: Any, optimizers: list[Any], report: Callable[[Iterable[Finding]], None], is_zero: bool
    ) -> None:
        self.failures: list[Exception] = []
        """The exceptions of the guard's own code. The hooks do nothing once there is one."""
        self.calls: deque[ForwardCall] = deque(maxlen=_MAX_CALLS)
        """The forward passes with gradients since the last check or step."""
        self.model_loss: Any = None
        self._step_of_call: int | None = None
        self.began_step = True
        """Whether a step has begun since this was last cleared. One that a scaler skips is not counted in `step`."""
        self.classes = 0
        self.is_fp16 = False
        self.waited = 0.0
        self.idle_since: float | None = None
        self._model, self._report = model, report
        self._keep_gradients = [] if is_zero else live.optimized_parameters(*optimizers)
        self._names, self._vocabulary = _known_argument_names(model), batches.vocabulary_of(live.unwrapped(model))
        modules = live.modules_of(model)
        self._embeddings = {module: name for name, module in modules.items() if isinstance(module, torch.nn.Embedding)}
        hook = partial(_Hook, failures=self.failures)
        handles = [
            model.register_forward_pre_hook(hook(self._before), with_kwargs=True),
            model.register_forward_hook(hook(self._after)),
            *(module.register_forward_pre_hook(hook(self._before_lookup)) for module in self._embeddings),
            *(module.register_forward_pre_hook(hook(self._before_layer)) for module in _outer_layers(model)),
        ]
        if hasattr(optimizers[0], "register_step_post_hook"):  # the first optimizer counts the steps for all
            handles.append(optimizers[0].register_step_post_hook(hook(self._stepped)))
        self._undo = ExitStack()
        for handle in handles:
            self._undo.callback(handle.remove)

    def before_step(self, optimizer: Any, work: Callable[[], None]) -> None:
        """Call `work` before each step of a DeepSpeed optimizer, which has no hooks."""
        step = optimizer.step

        @wraps(step)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            work()
            return step(*args, **kwargs)

        optimizer.step = preceded
        self._undo.callback(setattr, optimizer, "step", step)

    def close(self) -> None:
        """Remove the hooks."""
        self._undo.close()
        self.calls.clear()
        self.model_loss = None

    @property
    def step(self) -> int:
        """Return the step of the last forward pass, counting from 1."""
        return self._step_of_call or self._next_step()

    def _next_step(self) -> int:
        return int(getattr(self._model, "global_steps", live.history_of(self._model).step)) + 1

    @property
    def device(self) -> Any:
        """Return the device of the model."""
        return next((live.local(parameter).device for parameter in self._model.parameters()), torch.device("cpu"))

    def _before(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        if self.idle_since is not None:
            self.waited, self.idle_since = time.perf_counter() - self.idle_since, None
        step, parameters = self._next_step(), self._keep_gradients
        self.began_step |= step != self._step_of_call or (bool(parameters) and all(p.grad is None for p in parameters))
        self._step_of_call = step
        self.calls.append(call := ForwardCall.now(args, kwargs, self.device, self._names))
        self.is_fp16 |= call.autocast == torch.float16
        inner, inputs = live.unwrapped(self._model), call.inputs()
        ids = inputs.get("input_ids")
        # In a compiled model, the embedding's own hook does not run. Nor can it tell ids that were cast back.
        is_compiled = hasattr(self._model, "_orig_mod")
        if ids is not None and (is_compiled or ids.is_floating_point()) and hasattr(inner, "get_input_embeddings"):
            # The model may yet replace such ids, as some do with those of image tokens.
            findings = self._lookup_findings(inner.get_input_embeddings(), (ids,))
            self._report(replace(finding, severity="warning") for finding in findings)
        if self._embeddings:
            is_stock = type(inner).__module__.startswith("transformers.")
            self._report(batches.input_findings(inputs, self._vocabulary, has_stock_loss=is_stock))

    def _before_layer(self, *_: Any) -> None:
        """Detect fp16 inside the model, which may enter autocast itself, as under Accelerate, and return fp32."""
        self.is_fp16 |= torch.is_grad_enabled() and autocast_on(self.device) == torch.float16

    def _before_lookup(self, module: Any, args: tuple[Any, ...]) -> None:
        self._report(self._lookup_findings(module, args))

    def _lookup_findings(self, module: Any, args: tuple[Any, ...]) -> list[Finding]:
        if module not in self._embeddings or not args or not isinstance(args[0], torch.Tensor):
            return []
        # A script may have swapped the weight for a larger one, and ZeRO-3 shows an empty one.
        rows = max(module.num_embeddings, module.weight.shape[0])
        findings = batches.ids_findings(self._embeddings[module], args[0], rows)
        if type(module).forward is torch.nn.Embedding.forward and "forward" not in vars(module):
            return list(findings)
        # Another `forward` may take something else than ids, as positional embeddings take the attention mask.
        if "Word" in type(module).__name__:
            return [replace(finding, severity="warning") for finding in findings]
        return []

    def _after(self, _: Any, __: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            return
        named = dict(live.tensors_in(output, depth=1))
        loss, logits = named.get("loss"), named.get("logits", output)
        self.model_loss = None if loss is None else loss.detach()
        if isinstance(logits, torch.Tensor) and logits.ndim > 1:
            self.classes = logits.shape[1 if logits.ndim > 3 else -1]
            self.is_fp16 |= logits.dtype == torch.float16

    def _stepped(self, *_: Any) -> None:
        live.history_of(self._model).step += 1
        self.calls.clear()
        self.idle_since = time.perf_counter()
