"""All signs, and matching an event against them."""

from functools import cache

from shardmend.logs.detect import checkpoint_errors as checkpoints
from shardmend.logs.detect import out_of_memory as memory
from shardmend.logs.parse.events import Event, ParsedRun
from shardmend.logs.signs import distributed, environment, numerics, startup
from shardmend.logs.signs.sign import Sign
from shardmend.logs.verdict import Verdict
from shardmend.logs.wording import Index, position, says

SIGNS = (
    *environment.HARDWARE,
    *memory.SIGNS,
    *startup.SIGNS,
    *numerics.SIGNS,
    *checkpoints.SIGNS,
    *distributed.SIGNS,
    *environment.SIGNS,
)
"""Where an error fits several, the first is taken."""
VAGUE = (
    "CUDA error",
    "CUBLAS_STATUS",
    "cuDNN error",
    "CUDNN_STATUS",
    "Triton Error [CUDA]",
    "HIP error",
    "NCCL",
    "gloo/",
    "Failed to import",
    "cannot open shared object file",
)
"""Errors that are reported long after, or far from, what went wrong."""


@cache
def _index() -> Index[Sign]:
    return Index((sign, sign.wordings) for sign in SIGNS)


def signs_worded(text: str) -> list[Sign]:
    return [sign for sign, _ in _index().find(text)]


def signs_of(event: Event) -> list[Sign]:
    return [sign for sign in signs_worded(event.text) if not sign.places or event.passes_through(*sign.places)]


def verdict_of(sign: Sign, event: Event, run: ParsedRun) -> Verdict | None:
    links = event.telling
    lines = [line for link in links for line in link.lines]
    telling = next((line for line in lines if position(line.text, sign.wordings) is not None), event.line)
    heads = [link.line for link in links if telling in link.lines]
    verdict = Verdict(sign.rule, "", tuple(dict.fromkeys([telling, *heads])), event)
    return sign.refine(verdict, event, run) if sign.refine else verdict


def recognised(event: Event, run: ParsedRun, *, vague: bool = False) -> Verdict | None:
    """What the event shows by itself. With `vague`, by a vague sign as well."""
    signs = (sign for sign in signs_of(event) if not sign.explains and (vague or not sign.is_vague))
    return next(filter(None, (verdict_of(sign, event, run) for sign in signs)), None)


def explained(error: Event, warning: Event, run: ParsedRun) -> Verdict | None:
    signs = (sign for sign in signs_of(warning) if says(error.text, *sign.explains))
    return next(filter(None, (verdict_of(sign, warning, run) for sign in signs)), None)
