"""Which parameters a resumed ZeRO job will keep in fp32 while the others train in 16 bits.

ZeRO-3 gives those sub-groups of their own, so its files have to be laid out for them. Its config's
`data_types.keep_in_fp32_modules` names them. By default the model's class does, as many with experts do their routers.
"""

from collections.abc import Mapping

from shardmend.architectures import fp32_modules
from shardmend.architectures.families import Config
from shardmend.findings.words import some
from shardmend.formats.deepspeed import settings
from shardmend.formats.deepspeed.files import section
from shardmend.formats.snapshot import Snapshot
from shardmend.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_FIRST_RELEASE = (0, 19, 8)
"""The first release of DeepSpeed that keeps parameters in fp32."""


def kept_in_fp32(
    snapshot: Snapshot, stage: int, config: Config | None, arguments: Mapping[str, object]
) -> frozenset[str] | None:
    """Return their names, or None if the job is set up as the run was. `arguments` are the Trainer's."""
    engine = snapshot.engine
    if engine and (engine.stage == 3) == (stage == 3) and _choices(engine.config) == _choices(snapshot.config):
        return None
    is_older = engine is not None and settings.release(engine.version) < _FIRST_RELEASE
    if stage < 3 or is_older or settings.is_offloaded(snapshot.config, "param"):
        return frozenset()
    precision = _precision(snapshot, arguments)
    if precision == FLOAT32:
        return frozenset()
    patterns, is_fp16 = _stated_patterns(snapshot.config), precision != BFLOAT16
    if patterns is None:
        patterns = fp32_modules.family_patterns(config, is_fp16=is_fp16)
    if patterns is None:
        if names := _trained(snapshot, fp32_modules.possible_patterns(snapshot.weights, is_fp16=is_fp16)):
            reason = f"some models keep {some(names, 2)} in fp32, which ZeRO-3 stores apart, and no config says which"
            fix = (
                "Name the model's config.json with --base, or give --config a DeepSpeed config that lists "
                "data_types.keep_in_fp32_modules, and resume with that."
            )
            raise snapshot.refusal("ZeRO-3", reason + " model this is", fix)
        return frozenset()
    names = _trained(snapshot, patterns)
    if names and precision is None:
        reason = f"it stores {some(names, 2)} apart if the job trains in 16 bits, and nothing says whether it will"
        raise snapshot.refusal("ZeRO-3", reason, "Name a DeepSpeed config that states the precision with --config.")
    return frozenset(names)


def _stated_patterns(config: settings.Config) -> list[str] | None:
    stated = section(config, "data_types").get("keep_in_fp32_modules")
    return list(map(str, stated)) if isinstance(stated, list) else None


def _choices(config: settings.Config) -> tuple[object, ...]:
    return settings.precision(config), _stated_patterns(config), settings.is_offloaded(config, "param")


def _precision(snapshot: Snapshot, arguments: Mapping[str, object]) -> DType | None:
    """Return the precision that the job will train in, or None if neither its config nor the Trainer's run says."""
    precision = settings.precision(snapshot.config)
    is_automatic = any(section(snapshot.config, key).get("enabled") == "auto" for key in ("bf16", "fp16"))
    if precision != FLOAT32 or ((snapshot.engine or snapshot.is_config_named) and not is_automatic):
        return precision
    if "bf16" not in arguments:
        return None
    if arguments["bf16"]:
        return BFLOAT16
    return FLOAT16 if arguments.get("fp16") else FLOAT32


def _trained(snapshot: Snapshot, patterns: list[str]) -> list[str]:
    """Return the trained parameters that a pattern matches under any of their names."""
    matched = {snapshot.weights[name].tied_to or name for name in fp32_modules.matching(patterns, snapshot.weights)}
    return [str(name) for group in snapshot.groups for name in group.members if name in matched]
