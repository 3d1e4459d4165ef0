"""Ways of loading a checkpoint that cost the run."""

import ast
import re
from collections.abc import Iterator

from shardmend.findings import scripts as rules
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.scripts.program import Program
from shardmend.preflight.configs.scripts.ranks import rank_guard

# Not `checkpoint` alone: tutorials use that word for the name of a model on the Hub.
_OWN_CHECKPOINT = re.compile(
    r"(?i)resume|(?:output|save|checkpoint|ckpt)_(?:dir|folder)|(?:last|latest|best)_(?:model_)?(?:checkpoint|ckpt)"
    r"|checkpoint-[\d{]|global_step"
)
_LOADS_TENSORS = re.compile(r"(?<!scheduler)(?<!scaler)\.load_state_dict$")
_STARTS_RANKS = r"\.init_process_group$|^deepspeed\.(?:initialize|init_distributed)$|^accelerate\.Accelerator$"


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((word.value for word in call.keywords if word.arg == name), None)


def _with_definition(program: Program, node: ast.expr) -> str:
    """The expression's text, and that of the one value that its variable is given."""
    values = [
        each.value
        for each in program.nodes
        if isinstance(each, ast.Assign) and isinstance(node, ast.Name) and program.name_of(each.targets[0]) == node.id
    ]
    return " ".join(map(ast.unparse, [node, *values] if len(values) == 1 else [node]))


def check_mismatches(program: Program) -> Iterator[Issue]:
    for call in program.calls:
        option = _keyword(call, "ignore_mismatched_sizes")
        path = call.args[0] if call.args else _keyword(call, "pretrained_model_name_or_path")
        # A new number of labels is what the option is for.
        if not path or _keyword(call, "num_labels") or _keyword(call, "id2label"):
            continue
        if (
            isinstance(option, ast.Constant)
            and option.value
            and _OWN_CHECKPOINT.search(_with_definition(program, path))
        ):
            message = "A tensor that this run saved in the wrong shape would be replaced by random numbers."
            yield program.issue(rules.MISMATCH_IGNORED, option, message)


def _is_a_state_dict(program: Program, load: ast.Call) -> bool:
    """What is loaded goes into `load_state_dict`. Cached data sets are loaded too, and lie on the CPU."""
    parent = next(program.ancestry(load))[0]
    variable = program.name_of(parent.targets[0]) if isinstance(parent, ast.Assign) else None
    for call in ast.walk(program.scope_of(load)):
        if isinstance(call, ast.Call) and _LOADS_TENSORS.search(program.name_of(call.func)):
            parts = [part for argument in call.args for part in ast.walk(argument)]
            if load in parts or any(isinstance(part, ast.Name) and part.id == variable for part in parts):
                return True
    return False


def check_map_locations(program: Program) -> Iterator[Issue]:
    if not program.calls_any(_STARTS_RANKS):
        return
    loads = [call for call in program.calls if program.name_of(call.func) == "torch.load" and call.args]
    # A script that places a file in one branch loads it plainly only where there is a single process.
    placed = {
        (program.scope_of(call), ast.dump(call.args[0]))
        for call in loads
        if len(call.args) > 1 or any(word.arg in ("map_location", None) for word in call.keywords)
    }
    for call in loads:
        is_placed = (program.scope_of(call), ast.dump(call.args[0])) in placed
        is_own_file = "rank" in _with_definition(program, call.args[0])
        if not is_placed and not is_own_file and not rank_guard(program, call) and _is_a_state_dict(program, call):
            message = "Every rank loads these tensors onto the GPU that saved them, which may run out of memory."
            yield program.issue(rules.LOAD_WITHOUT_MAP_LOCATION, call, message)
