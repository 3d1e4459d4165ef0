"""Errors in a script's own words, or in those of a release that no sign knows.

A paraphrase is a few topics that one message has to touch. That is weaker than a wording, so it is tried only on
an error that is otherwise unknown, and its verdict says that it may be something else.
"""

import re

from shardmend.findings import catalogue, shared_causes
from shardmend.findings.causes import distributed, environment, numerics, reading, resuming, startup
from shardmend.findings.finding import Rule
from shardmend.logs.detect.checkpoint_errors import with_command
from shardmend.logs.parse.events import Event, ParsedRun
from shardmend.logs.verdict import Alternative, Verdict

_WIDTH = 600
_BF16, _FP16 = r"\b(bf16|bfloat16)", r"\b(fp16|float16)"
_GPU = r"\b(gpus?|cuda)\b"
_SAVED = r"checkpoint|\bckpt"
_REFUSED = r"\bnot\b|n't\b|cannot|unsupported|incompatible|requires?\b|\bneeds?\b"
_DIFFERS = r"mismatch|\bbut\b|differ|(not|n't) (match|equal)|!=|\bvs\b"
_TOPICS: tuple[tuple[Rule, tuple[str, ...]], ...] = (
    (startup.FP16_BF16_BOTH, (_BF16, _FP16, r"same time|simultaneous|mutually exclusive|together|only one|\bboth\b")),
    (numerics.BF16_UNSUPPORTED, (_BF16, _REFUSED, r"support|ampere|capability", r"gpu|device\b|hardware|ampere")),
    (startup.LOCAL_RANK_ARG, (r"--local[-_]rank", r"unrecogni|unknown|unexpected|invalid|parse|lexer|no such")),
    (startup.DEVICE_MAP_CONFLICT, (r"device_map", _REFUSED, r"deepspeed|zero|ddp|distributed|fsdp")),
    (startup.BATCH_SIZE_MISMATCH, (r"(global|total|train).batch", r"micro|per.device|accum", rf"divisible|{_DIFFERS}")),
    (startup.OPTIMIZER_MISSING, (r"deepspeed|\bzero\b|engine", r"(no|without an?|requires an|provide an?) optimizer")),
    (shared_causes.OFFLOAD_CLIENT_OPTIMIZER, (r"offload", r"deepspeedcpuadam", _REFUSED)),
    (environment.NO_GPU, (_GPU, r"found (0|no) (\w+ )?(devices|gpus)|\b0 gpus|device_count(\(\))? ?(is|==?) ?0")),
    (environment.NO_GPU, (r"\b(gpu|cuda) is (required|unavailable)|(requires|needs) (a|at least one) (\S+ )?gpu\b",)),
    (
        distributed.GPU_COUNT_MISMATCH,
        (_GPU, r"local.rank|nproc|processes|world.size", r"exceeds|more \w+ than|(greater|larger) than|only \d+ "),
    ),
    (resuming.WORLD_SIZE_CHANGED, (_SAVED, r"\d+ (ranks|gpus|processes)|world.size|dp.size", _DIFFERS)),
    (catalogue.MISSING, (_SAVED, r"\bshards?\b", r"missing|not found|found only|only found|not exist")),
    (catalogue.TRUNCATED, (rf"{_SAVED}|safetensors", r"truncated|corrupt|unexpected end|incomplete file")),
    (resuming.OPTIMIZER_STATE_MISMATCH, (r"optimizer.state", r"param", _DIFFERS)),
    (
        numerics.PAD_TOKEN_MISSING,
        (r"pad(ding)?.token", r"not (set|defined)|is none|missing|must be (set|defined)|no pad"),
    ),
    (numerics.LABELS_ALL_MASKED, (r"labels|targets", r"\b(all|every)\b", r"-100|masked|ignore_index")),
    (numerics.INDEX_OUT_OF_RANGE, (r"token.id|input.ids|\blabel", r"vocab|num_(classes|labels)", r"exceed|out of|>=")),
    (numerics.DEVICE_MISMATCH, (r"\bcpu\b", r"\bcuda:\d", r"same device|different devices?|expected")),
    (environment.PACKAGE_VERSION_CONFLICT, (r"^[\w.]*(import|version)\w*: ", r"version|upgrade", r"[<>]=? ?\d+\.\d")),
)
_PARAPHRASES = [(rule, [re.compile(topic) for topic in topics]) for rule, topics in _TOPICS]
_OF_CHECKPOINTS = (resuming.WORLD_SIZE_CHANGED, catalogue.MISSING, catalogue.TRUNCATED)
_MISSPELT = ("KeyError", "AttributeError", "NameError", "TypeError")
"""These quote a name, which says nothing of what went wrong."""


def paraphrased(error: Event, run: ParsedRun) -> Verdict | None:
    last = error.telling[-1]
    text = last.line.text.strip()[:_WIDTH].lower()
    rule = next((rule for rule, topics in _PARAPHRASES if all(topic.search(text) for topic in topics)), None)
    if rule is None or last.name in _MISSPELT:
        return None
    other = Alternative(reading.UNKNOWN, "This wording is not a known one: read the line that raised it.")
    verdict = Verdict(rule, "", (last.line,), error, alternatives=(other,))
    return with_command(verdict, error, run) if rule in _OF_CHECKPOINTS else verdict
