"""All the rules for one program, and the DeepSpeed configs that it holds."""

import ast
import re
from collections.abc import Iterator

from shardmend.preflight.configs.deepspeed.checks import OWN_KEYS
from shardmend.preflight.configs.deepspeed.job import Route
from shardmend.preflight.configs.reading.python_tree import Dicts, pairs_of
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node
from shardmend.preflight.configs.scripts.loading import check_map_locations, check_mismatches
from shardmend.preflight.configs.scripts.numerics import check_logarithms, check_totals
from shardmend.preflight.configs.scripts.program import Program
from shardmend.preflight.configs.scripts.ranks import check_ranks

_CONFIG_VARIABLE = re.compile(r"(?i)(?:^|_)(?:ds|deepspeed)_?(?:config|cfg)")
_BLOCKS = ("fp16", "bf16", "optimizer", "scheduler")


def check_program(program: Program) -> Iterator[Issue]:
    yield from program.unread
    for check in (check_ranks, check_totals, check_logarithms, check_mismatches, check_map_locations):
        yield from check(program)


def route_of(program: Program) -> Route | None:
    if program.calls_any(r"^(?:transformers|trl)\..*(?:Trainer|TrainingArguments)$"):
        return "trainer"
    if program.calls_any(r"^deepspeed\.initialize$"):
        return "raw"
    return "accelerate" if program.calls_any(r"^accelerate\..*DeepSpeedPlugin$") else None


def completes_config(program: Program) -> bool:
    """Lightning adds the batch size, accumulation, clipping and precision to the config that it is given."""
    return program.calls_any(r"^(?:pytorch_)?lightning(?:_fabric)?\..*DeepSpeed(?:Strategy|Plugin)$")


def configs_in(program: Program) -> Iterator[Node]:
    dicts = Dicts(program.source, program.module)
    for code in program.nodes:
        if not isinstance(code, ast.expr) or not (pairs := pairs_of(code)):
            continue
        names = {key for key, _, _ in pairs}
        has_block = any(key in _BLOCKS and pairs_of(value) for key, _, value in pairs)
        is_named = bool(_CONFIG_VARIABLE.search(dicts.variable_of(code)))
        if names.intersection(OWN_KEYS) or has_block + is_named + ("train_batch_size" in names) > 1:
            yield dicts.tree(code)
