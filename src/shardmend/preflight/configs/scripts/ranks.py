"""Calls that every rank must make, under a test that only the main rank passes."""

import ast
import re
from collections.abc import Iterator

from shardmend.findings import scripts as rules
from shardmend.findings import shared_causes
from shardmend.findings.finding import Rule
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.scripts.program import Program

_RANK = re.compile(r"(?i)(?:^|\.)(?:(?:get_)?(?:global_|local_|world_)?rank|(?:local_)?process_index)$")
_IS_MAIN = re.compile(
    r"(?:^|\.)(?:is_(?:local_)?(?:main|master)(?:_process)?|is_(?:world|local)_process_zero|is_global_zero"
    r"|is_rank_?(?:0|zero)|master_process)$"
)
_COLLECTIVE = re.compile(
    r"(?:torch\.distributed|deepspeed\.comm)\.(?:(?:monitored_)?barrier|all_(?:reduce|gather|to_all)\w*|broadcast\w*"
    r"|reduce(?:_scatter\w*)?|gather(?:_object)?|scatter\w*)$"
    r"|(?:^|\.)accelerator\.(?:wait_for_everyone|gather|gather_for_metrics|reduce|pad_across_processes)$"
    r"|^accelerate\.utils\.(?:gather|gather_object|broadcast|broadcast_object_list|reduce)$"
)
_ALWAYS_SHARDED = re.compile(
    r"torch\.distributed\.checkpoint\.(?:\w+\.)?(?:save|async_save|save_state_dict|get_(?:model_|optimizer_)?state_dict)$"
    r"|FullyShardedDataParallel\.(?:(?:full_|sharded_)?optim_state_dict|summon_full_params)$|\.save_16bit_model$"
)
_SHARDED_IF_THE_MODEL_IS = re.compile(
    r"(?:^|\.)(?:accelerator\.(?:save_state|save_model|get_state_dict)|trainer\.save_model)$"
)
_OPTIMIZER_LOAD = re.compile(r"(?i)(?:^|[._])(?:opt|optim\w*)\.load_state_dict$")
_COMPARISONS = {
    **dict.fromkeys([(ast.Eq, "0"), (ast.LtE, "0"), (ast.Lt, "1"), (ast.In, "-1, 0"), (ast.In, "0, -1")], True),
    **dict.fromkeys([(ast.NotEq, "0"), (ast.Gt, "0"), (ast.NotIn, "-1, 0"), (ast.NotIn, "0, -1")], False),
}
_SUBGROUP_WORDS = ("group", "process_group", "no_dist")


def _is_rank(program: Program, node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and program.name_of(node.func) == "int" and node.args:
        return any(isinstance(part, ast.Constant) and part.value in ("RANK", "LOCAL_RANK") for part in ast.walk(node))
    return bool(_RANK.search(program.name_of(node.func if isinstance(node, ast.Call) else node)))


def _picks_main(program: Program, test: ast.expr) -> bool | None:
    """True if only the main rank passes the test, False if exactly the others do, None if it is about neither."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _picks_main(program, test.operand)
        return None if inner is None else not inner
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and _is_rank(program, test.left):
        return _COMPARISONS.get((type(test.ops[0]), ast.unparse(test.comparators[0]).strip("[](){}")))
    return True if _IS_MAIN.search(program.name_of(test.func if isinstance(test, ast.Call) else test)) else None


def _branch(program: Program, test: ast.expr, *, taken: bool) -> bool | None:
    """The same, for the ranks that enter one branch of an `if`."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And if taken else ast.Or):
        return next((side for part in test.values if (side := _branch(program, part, taken=taken)) is not None), None)
    if isinstance(test, ast.BoolOp):
        # `local_rank == -1` is a run without ranks.
        parts = [part for part in test.values if not ast.unparse(part).endswith("rank == -1")]
        return True if parts and all(_branch(program, part, taken=taken) for part in parts) else None
    side = _picks_main(program, test)
    return None if side is None else side == taken


def rank_guard(program: Program, node: ast.AST) -> bool | None:
    """True if only the main rank reaches this code, False if only the others do."""
    for parent, child in program.ancestry(node):
        if isinstance(parent, ast.If) and child is not parent.test:
            side = _branch(program, parent.test, taken=child in parent.body)
            if side is not None:
                return side
        block = getattr(parent, "body", None)
        for earlier in block[: block.index(child)] if isinstance(block, list) and child in block else ():
            leaves = isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return | ast.Continue)
            if leaves and _branch(program, earlier.test, taken=False):
                return True
    return None


def _rule_for(program: Program, name: str, engines: set[str], wrapped: set[str]) -> Rule | None:
    owner, _, method = name.rpartition(".")
    if _COLLECTIVE.search(name):
        return rules.COLLECTIVE_ON_ONE_RANK
    if _OPTIMIZER_LOAD.search(name):
        return shared_causes.OPTIMIZER_ON_ONE_RANK
    is_save = (
        _ALWAYS_SHARDED.search(name)
        or (method == "save_checkpoint" and owner in engines)
        or (method == "state_dict" and owner in wrapped)
        or (_SHARDED_IF_THE_MODEL_IS.search(name) and re.search("(?i)deepspeed|fsdp", program.source.text))
    )
    return rules.SAVE_ON_ONE_RANK if is_save else None


def _is_matched(program: Program, call: ast.Call, rule: Rule) -> bool:
    """The other ranks make the same call in a branch of their own, or are sent what the main rank loaded."""
    name = program.name_of(call.func)
    for other in (node for node in ast.walk(program.scope_of(call)) if isinstance(node, ast.Call)):
        other_name = program.name_of(other.func)
        if other_name == name and rank_guard(program, other) is False:
            return True
        if rule is shared_causes.OPTIMIZER_ON_ONE_RANK and re.search("broadcast|scatter", other_name):
            return True
    return False


def _is_for_all_ranks(call: ast.Call, name: str) -> bool:
    has_group = any(word.arg in _SUBGROUP_WORDS for word in call.keywords) or (name.endswith("barrier") and call.args)
    return not has_group


def check_ranks(program: Program) -> Iterator[Issue]:
    engines = program.made_by(r"^deepspeed\.initialize$")
    wrapped = program.made_by(r"FullyShardedDataParallel$")
    outcomes = {
        rules.COLLECTIVE_ON_ONE_RANK: "waits for all ranks, and only the main rank calls it. The job hangs.",
        rules.SAVE_ON_ONE_RANK: "needs every rank's shard, and only the main rank calls it. The job hangs.",
        shared_causes.OPTIMIZER_ON_ONE_RANK: "runs on the main rank alone, so the replicas drift apart.",
    }
    for call in program.calls:
        name = program.name_of(call.func)
        rule = _rule_for(program, name, engines, wrapped)
        if (
            rule
            and _is_for_all_ranks(call, name)
            and rank_guard(program, call)
            and not _is_matched(program, call, rule)
        ):
            yield program.issue(rule, call, f"{'.'.join(name.split('.')[-2:]).lstrip('.')} {outcomes[rule]}")
