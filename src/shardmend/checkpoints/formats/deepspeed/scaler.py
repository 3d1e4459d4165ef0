"""The loss scale of fp16 training, between DeepSpeed's scalers and torch's `GradScaler`."""

from collections.abc import Mapping
from typing import Any

from shardmend.checkpoints.containers.inert_pickle import Global, Instance
from shardmend.checkpoints.containers.pickling import instance
from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.deepspeed_config import section
from shardmend.tensors.dtypes import FLOAT16

_MODULE = "deepspeed.runtime.fp16.loss_scaler"


def _own(engine: DeepSpeedState | None) -> dict[str, Any] | None:
    """The state of DeepSpeed's scaler, if that is a dynamic one."""
    own = engine.wrapper.get("loss_scaler") if engine else None
    state = own.attributes if isinstance(own, Instance) else own
    return state if isinstance(state, dict) and "scale_window" in state and "cur_scale" in state else None


def _from_torch(state: object, step: int) -> dict[str, Any] | None:
    if not isinstance(state, dict) or not isinstance(state.get("scale"), float):
        return None
    calm = state.get("_growth_tracker")
    return {
        "cur_scale": state["scale"],
        "cur_iter": step,
        "last_overflow_iter": step - 1 - (calm if isinstance(calm, int) else 0),
        "scale_factor": state.get("growth_factor", 2.0),
        "scale_window": state.get("growth_interval", 2000),
    }


def _number(fp16: Mapping[str, object], key: str, default: int) -> float:
    value = fp16.get(key)
    return value if isinstance(value, (int, float)) and 0 <= value < 2**63 else default


def _dynamic(fp16: Mapping[str, object], state: Mapping[str, object]) -> dict[str, object]:
    """As the config would start it, and then as far as `state` goes."""
    delay = _number(fp16, "hysteresis", 2)
    start = {
        "cur_scale": 2 ** min(_number(fp16, "initial_scale_power", 16), 64),
        "dynamic": True,
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": _number(fp16, "loss_scale_window", 1000),
        "min_scale": _number(fp16, "min_loss_scale", 1),
        "delayed_shift": delay,
        "cur_hysteresis": delay,
        "consecutive_hysteresis": fp16.get("consecutive_hysteresis") is True,
        "raise_error_at_min_scale": True,
        "dtype": Global("torch", "float16"),
    }
    scaler = instance(f"{_MODULE}.DynamicLossScaler", {**start, **state})
    return {"loss_scaler": scaler, "dynamic_loss_scale": True, "overflow": False}


def fixed_at(scale: float) -> dict[str, object]:
    scaler = instance(f"{_MODULE}.LossScaler", {"cur_scale": scale, "dynamic": False})
    return {"loss_scaler": scaler, "dynamic_loss_scale": False, "overflow": False}


def for_deepspeed(training_state: TrainingState) -> dict[str, object] | None:
    """The entries of ZeRO's state. None if the run had no scaler, and the config does not say whether to have one."""
    engine, fp16 = training_state.engine, section(training_state.config, "fp16")
    is_fp16, is_open = (
        deepspeed_config.precision(training_state.config) == FLOAT16,
        not (engine or training_state.is_config_named) or fp16.get("enabled") == "auto",
    )
    is_as_before = engine is not None and (is_open or is_fp16 == (deepspeed_config.precision(engine.config) == FLOAT16))
    if engine and is_as_before and isinstance(engine.wrapper.get("loss_scaler"), Instance):
        kept = {key: value for key, value in engine.wrapper.items() if key != "clip_grad"}
        return {"dynamic_loss_scale": False, "overflow": False} | kept
    if not is_fp16 and not is_open:
        return fixed_at(1.0)
    if is_fp16 and (scale := _number(fp16, "loss_scale", 0)):
        return fixed_at(scale)
    state = _own(engine) or _from_torch(training_state.extras.get("scaler"), training_state.step)
    return _dynamic(fp16, state or {}) if state or is_fp16 else None


def for_torch(engine: DeepSpeedState | None) -> dict[str, object] | None:
    """What `GradScaler.load_state_dict` takes."""
    state = _own(engine)
    keys = ("cur_scale", "scale_factor", "scale_window", "cur_iter", "last_overflow_iter")
    if state is None or not all(isinstance(state.get(key), (int, float)) and abs(state[key]) < 2**63 for key in keys):
        return None
    scale, factor, window, now, last = (state[key] for key in keys)
    return {
        "scale": float(scale),
        "growth_factor": float(factor),
        "backoff_factor": 1 / (factor or 2),
        "growth_interval": int(window),
        "_growth_tracker": int(max(now - 1 - last, 0) % (window or 1)),
    }
