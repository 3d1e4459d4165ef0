"""Which parameters a resumed ZeRO job will keep in fp32 while the others train in 16 bits.

ZeRO-3 gives those sub-groups of their own, so its files have to be laid out for them. Its config's
`data_types.keep_in_fp32_modules` names them. By default the model's class does, as many with experts do their routers.
"""

from collections.abc import Mapping

from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.findings.formatting import format_names
from shardmend.frameworks import deepspeed_config
from shardmend.frameworks.deepspeed_config import section
from shardmend.models import fp32_modules
from shardmend.models.families import Config
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_FIRST_RELEASE = (0, 19, 8)
"""The first release of DeepSpeed that keeps parameters in fp32."""


def kept_in_fp32(
    training_state: TrainingState, stage: int, config: Config | None, arguments: Mapping[str, object]
) -> frozenset[str] | None:
    """Return their names, or None if the job is set up as the run was. `arguments` are the Trainer's."""
    engine = training_state.engine
    if engine and (engine.stage == 3) == (stage == 3) and _choices(engine.config) == _choices(training_state.config):
        return None
    is_older = engine is not None and deepspeed_config.release(engine.version) < _FIRST_RELEASE
    if stage < 3 or is_older or deepspeed_config.is_offloaded(training_state.config, "param"):
        return frozenset()
    precision = _precision(training_state, arguments)
    if precision == FLOAT32:
        return frozenset()
    patterns, is_fp16 = _stated_patterns(training_state.config), precision != BFLOAT16
    if patterns is None:
        patterns = fp32_modules.family_patterns(config, is_fp16=is_fp16)
    if patterns is None:
        if names := _trained(training_state, fp32_modules.possible_patterns(training_state.weights, is_fp16=is_fp16)):
            reason = (
                f"some models keep {format_names(names, 2)} in fp32, which ZeRO-3 stores apart, and no "
                "config says which"
            )
            fix = (
                "Name the model's config.json with --base, or give --config a DeepSpeed config that lists "
                "data_types.keep_in_fp32_modules, and resume with that."
            )
            raise training_state.refusal("ZeRO-3", reason + " model this is", fix)
        return frozenset()
    names = _trained(training_state, patterns)
    if names and precision is None:
        reason = (
            f"it stores {format_names(names, 2)} apart if the job trains in 16 bits, and nothing says whether it will"
        )
        raise training_state.refusal(
            "ZeRO-3", reason, "Name a DeepSpeed config that states the precision with --config."
        )
    return frozenset(names)


def _stated_patterns(config: deepspeed_config.Config) -> list[str] | None:
    stated = section(config, "data_types").get("keep_in_fp32_modules")
    return list(map(str, stated)) if isinstance(stated, list) else None


def _choices(config: deepspeed_config.Config) -> tuple[object, ...]:
    return deepspeed_config.precision(config), _stated_patterns(config), deepspeed_config.is_offloaded(config, "param")


def _precision(training_state: TrainingState, arguments: Mapping[str, object]) -> DType | None:
    """Return the precision that the job will train in, or None if neither its config nor the Trainer's run says."""
    precision = deepspeed_config.precision(training_state.config)
    is_automatic = any(section(training_state.config, key).get("enabled") == "auto" for key in ("bf16", "fp16"))
    if precision != FLOAT32 or ((training_state.engine or training_state.is_config_named) and not is_automatic):
        return precision
    if "bf16" not in arguments:
        return None
    if arguments["bf16"]:
        return BFLOAT16
    return FLOAT16 if arguments.get("fp16") else FLOAT32


def _trained(training_state: TrainingState, patterns: list[str]) -> list[str]:
    """Return the trained parameters that a pattern matches under any of their names."""
    matched = {
        training_state.weights[name].tied_to or name
        for name in fp32_modules.matching_names(patterns, training_state.weights)
    }
    return [str(name) for group in training_state.groups for name in group.members if name in matched]
