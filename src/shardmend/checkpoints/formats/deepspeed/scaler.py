"""Converting the loss scale of fp16 training between DeepSpeed's scalers and torch's `GradScaler`."""

from collections.abc import Mapping
from typing import Any

from shardmend.checkpoints.containers.inert_pickle import Global, Instance
from shardmend.checkpoints.containers.pickling import instance
from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.frameworks.deepspeed_config import is_auto_or_computed, is_on, precision, section
from shardmend.tensors.dtypes import FLOAT16

_MODULE = "deepspeed.runtime.fp16.loss_scaler"


def for_deepspeed(training: TrainingState) -> dict[str, object] | None:
    """Return the scaler's entries in ZeRO's state, or None if neither the run nor the config gives a scaler."""
    engine, fp16 = training.engine, section(training.config, "fp16")
    target_is_fp16 = precision(training.config) == FLOAT16
    is_precision_unknown = not (engine or training.has_user_config) or is_auto_or_computed(fp16.get("enabled"))
    keeps_precision = engine is not None and (
        is_precision_unknown or target_is_fp16 == (precision(engine.config) == FLOAT16)
    )
    if engine and keeps_precision and isinstance(engine.scaler_and_clipping.get("loss_scaler"), Instance):
        saved = {key: value for key, value in engine.scaler_and_clipping.items() if key != "clip_grad"}
        return {"dynamic_loss_scale": False, "overflow": False} | saved
    if not target_is_fp16 and not is_precision_unknown:
        return static_scaler(1.0)
    if target_is_fp16 and (scale := _setting(fp16, "loss_scale", default=0)):  # 0 means a dynamic scale
        return static_scaler(scale)
    state = _dynamic_state(engine) or _from_torch(training.extras.get("scaler"), training.step)
    return _dynamic_scaler(fp16, state) if state or target_is_fp16 else None


def static_scaler(scale: float) -> dict[str, object]:
    """Return the entries in ZeRO's state for a loss scale that never changes."""
    scaler = instance(f"{_MODULE}.LossScaler", {"cur_scale": scale, "dynamic": False})
    return {"loss_scaler": scaler, "dynamic_loss_scale": False, "overflow": False}


def for_torch(engine: DeepSpeedState | None) -> dict[str, object] | None:
    """Return what `GradScaler.load_state_dict` takes, or None if the engine has no dynamic scaler."""
    state = _dynamic_state(engine)
    keys = ("cur_scale", "scale_factor", "scale_window", "cur_iter", "last_overflow_iter")
    if not all(isinstance(state.get(key), (int, float)) and abs(state[key]) < 2**63 for key in keys):
        return None
    steps_since_overflow = max(state["cur_iter"] - 1 - state["last_overflow_iter"], 0)
    return {
        "scale": float(state["cur_scale"]),
        "growth_factor": float(state["scale_factor"]),
        "backoff_factor": 1 / (state["scale_factor"] or 2),
        "growth_interval": int(state["scale_window"]),
        "_growth_tracker": int(steps_since_overflow % (state["scale_window"] or 1)),
    }


def _dynamic_state(engine: DeepSpeedState | None) -> dict[str, Any]:
    scaler = engine.scaler_and_clipping.get("loss_scaler") if engine else None
    state = scaler.attributes if isinstance(scaler, Instance) else scaler
    return state if isinstance(state, dict) and "scale_window" in state and "cur_scale" in state else {}


def _from_torch(state: object, step: int) -> dict[str, Any]:
    if not isinstance(state, dict) or not isinstance(state.get("scale"), float):
        return {}
    steps_since_overflow = state.get("_growth_tracker")
    return {
        "cur_scale": state["scale"],
        "cur_iter": step,
        "last_overflow_iter": step - 1 - (steps_since_overflow if isinstance(steps_since_overflow, int) else 0),
        "scale_factor": state.get("growth_factor", 2.0),
        "scale_window": state.get("growth_interval", 2000),
    }


def _setting(fp16: Mapping[str, object], key: str, default: int) -> float:
    value = fp16.get(key)
    return value if isinstance(value, (int, float)) and 0 <= value < 2**63 else default


def _dynamic_scaler(fp16: Mapping[str, object], state: Mapping[str, object]) -> dict[str, object]:
    """Return the scaler that the config's `fp16` block would create, updated with `state`."""
    hysteresis = _setting(fp16, "hysteresis", 2)
    initial = {
        "cur_scale": 2 ** min(_setting(fp16, "initial_scale_power", 16), 64),
        "dynamic": True,
        "cur_iter": 0,
        "last_overflow_iter": -1,
        "scale_factor": 2.0,
        "scale_window": _setting(fp16, "loss_scale_window", 1000),
        "min_scale": _setting(fp16, "min_loss_scale", 1),
        "delayed_shift": hysteresis,
        "cur_hysteresis": hysteresis,
        "consecutive_hysteresis": is_on(fp16, "consecutive_hysteresis"),
        "raise_error_at_min_scale": True,
        "dtype": Global("torch", "float16"),
    }
    scaler = instance(f"{_MODULE}.DynamicLossScaler", {**initial, **state})
    return {"loss_scaler": scaler, "dynamic_loss_scale": True, "overflow": False}
