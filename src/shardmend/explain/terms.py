"""Turns English text into search terms: words are normalised, stemmed, and replaced by their synonym's term."""

import difflib
import re
from collections.abc import Collection
from functools import cache

FAULT_SYNONYMS = {
    "oom": "out of memory, outofmemory, out of vram, not enough memory, insufficient memory, not fit, memory error, "
    "error out of memory, memory overflow, not allocate memory, out of gpu memory, out of cuda memory, memory "
    "issue, exceed memory",
    "nan": "inf, infinite, non finite",
    "hang": "hung, stuck, freeze, froze, deadlock, stall, unresponsive, not progress, not return, not finish, frozen, "
    "locks up, not proceed, not respond",
    "timeout": "time out, timed out, watchdog",
    "killed": "sigkill, code 9, signal 9, code 137, oom kill",
    "terminated": "sigterm, sighup, signal 15, preempted, time limit, cancelled, interrupted",
    "excess": "more memory, excessive memory",
    "slow": "slower, slowly, slowdown, sluggish, takes ages, takes long, bottleneck, takes longer, takes hours",
    "corrupt": "corruption, truncated, damaged, broken file",
    "garbage": "gibberish, nonsense, garbled, incoherent, junk, repetitive, repetition",
    "grow": "increase, climb, creep, rise, go up, leak, not released, not freed, accumulates",
    "explode": "explosion, blow up, diverge, divergence, unstable, instability, collapse",
    "spike": "jump",
    "flat": "plateau, constant, loss stuck, accuracy stuck, not decrease, not go down, not fall, not drop, not improve,"
    " stagnant, unchanged, not change, not reduce",
    "unlearned": "not learn, not converge, fail converge, underfit",
    "oscillate": "fluctuate, noisy, bounce, erratic",
    "differ": "different, difference, inconsistent, discrepancy, not same, vary, gap",
    "mismatch": "not match, incompatible, compatibility, conflict",
    "missing": "lose, not found, not find, not exist, absent, lost, not saved",
    "ignored": "not effect, not take effect, not applied, overridden",
    "worse": "bad, poor, terrible, degrade, degradation, performance drop, drop performance, accuracy drop, ruin, not "
    "good",
    "wrong": "incorrect, not correct, erroneous, weird, strange, abnormal, odd, unexpected, not expected",
    "empty": "shape 0, size 0, incomplete, blank",
    "fail": "failure, error, crash, exception, broken, broke, break, not work, stopped working, problem, issue, "
    "complain, unsupported, not supported, assertion, reject, trouble, abort, raise",
    "die": "died, dying, stop, exit, quit, shut down",
    "silent": "not error, not warning, not traceback, not message",
    "irreproducible": "reproduce, nondeterministic, deterministic",
    "idle": "underutilized, underused, not utilize, not fully used",
}
"""Terms that say what went wrong, each with other ways to say it."""

OTHER_SYNONYMS = {
    "start": "startup, begin, beginning, launch, init, initialize, initialization, immediately, soon, first step",
    "later": "suddenly, halfway, middle, eventually, over time, gradually",
    "resume": "resumption, restart, continue, restore",
    "convert": "conversion, merge, consolidate, zero to fp32",
    "evaluation": "eval, evaluate, validation, val, test set, compute metrics",
    "train": "finetune, pretrain, sft",
    "checkpoint": "ckpt, state dict",
    "recompute": "gradient checkpointing, activation checkpointing",
    "gradient": "grad",
    "weight": "parameter, param",
    "accuracy": "acc, f1, recall, metric, score",
    "lr": "learning rate, scheduler",
    "memory": "vram, mem",
    "usage": "consumption, consume",
    "ram": "cpu memory, host memory, system memory, cpu ram",
    "gpu": "card, graphics card",
    "multigpu": "multi gpu, multiple gpu, several gpu, more gpu, distributed",
    "multinode": "multi node, multiple node, several node, more node, multi machine, multiple machine, multi server, "
    "multiple gpu node, across node",
    "single": "one, 1",
    "utilization": "utilisation, utilize, util, gpu usage",
    "speed": "speedup, throughput, faster, mfu, tflops",
    "build": "compile, compilation, jit, ninja",
    "upgrade": "downgrade, new version, new release",
    "config": "configuration, setting, yaml, json",
    "fp16": "float16, half, amp, mixed precision",
    "bf16": "bfloat16",
    "lora": "qlora, peft, adapter",
    "generate": "generation, inference, response, answer",
    "high": "higher, large, larger, huge, big",
    "low": "lower",
    "torch": "pytorch",
    "rnn": "lstm, gru, recurrent",
    "convolution": "conv, convnet, cnn",
    "container": "docker, kubernetes, pod",
    "result": "quality, performance",
    "data": "dataset",
}
"""Terms that say when or where it went wrong, each with other ways to say it."""

_OTHER_FAULT_WORDS = (
    "not only high low zero negative overfit overflow skip reset tiny vanish unused segfault disappear full same"
)
_JARGON = (
    "torch pytorch deepspeed fsdp ddp nccl cuda cudnn gpu vram zero1 zero2 zero3 epoch checkpoint ckpt lora qlora "
    "peft sft dpo finetun pretrain optimizer grad fp16 bf16 fp32 tensor logits dataloader dataset tokeniz safetensors "
    "transformers accelerate megatron slurm llm llama qwen mistral bert gpt rnn lstm cnn neural warmup offload "
    "overfit a100 h100 v100 nvidia convnet training trained trainer model loss accuracy validation eval inference "
    "converg batch resum seed reproduc multi"
)
JARGON_PREFIXES = tuple(_JARGON.split())
"""A text is about training if one of its words begins with one of these."""
_COMMON_WORDS = (
    "a about after again all almost also always am an and any anyone anything are as at back be because become "
    "becomes been before being both bug but by can completely constantly could despite did do does doing during each "
    "else even ever every few fine for forever from get gets getting give gives got had happen happens has have "
    "having hello help here hi how however i if im in into is it its just keep keeps like look looks m many me much "
    "my need normal now of ok okay on once or our please question quite ran really s say says seem seems should show "
    "shows since so some something still such than that the their them then there these they this though through to "
    "too tried try trying until very via want was way we well were what when where which while why will with would "
    "yet you your"
)
_STOP_WORDS = frozenset(_COMMON_WORDS.split())
_REWRITES = {
    r"\b(?:can['\u2019]?t|cannot|can not|could not|unable)\b": "fail not",
    r"\bwon['\u2019]?t\b": "not",
    r"n['\u2019]t\b|(?:(?<=\bdoes)|(?<=\bdid)|(?<=\bdo)|(?<=\bis)|(?<=\bare))nt\b": " not",
    r"\b(?:no|never|without|nothing)\b": "not",
    r"(?<![a-z])(?:zero[ _-]?(?:stage)?|stage)[ _-]?([123])(?![\da-z])": r"zero\1",
    r"\b(fine|pre)[ -](?=tun|train)": r"\1",
    r"\b0\.0+\b": "0",
    r"(\d)[.,](?=\d)": r"\1",
    r"\b(?:step|iteration|iter|epoch) [01]\b|\bfirst (?:\w+ )?(?:step|iteration)s?\b": "start",
    r"\b(?:step|iteration|iter|epoch) \d+|\bafter (?:\w+ ){1,3}(?:step|iteration|epoch|hour|day)s\b": "later",
    r"\b(?:[2-9]|\d\d+|two|four|eight) ?(gpu|node|machine|server)s?\b": r"multi \1",
}
"""Regular expressions that unify contractions, negations, ZeRO stages and numbers. They are applied in order."""
_MAX_STEM_LENGTH = 7
"""Cutting words off here unifies long endings, as in "reproduce", "reproduction" and "reproducible"."""
_MAX_SYNONYM_WORDS = 4
_MIN_MISSPELT_LENGTH = 6
"""A shorter word is one letter away from too many others."""
_MIN_SPELLING_SIMILARITY = 0.83


def split_words(text: str) -> list[str]:
    """Return the lower-case words of a text, without stop words."""
    text = text.lower()
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    return [word for word in re.findall(r"[^\W_]+", text) if word not in _STOP_WORDS]


def stem(word: str) -> str:
    """Return a word without its ending, so that "saves", "saved" and "saving" become the same."""
    word = re.sub(r"(?<=\w{3})(?<!s)s$", "", word)
    word = re.sub(r"(?<=\w{2})(?:ing|ed|e)$", "", word)
    return re.sub(r"([mnpt])\1$", r"\1", word)[:_MAX_STEM_LENGTH]


@cache
def _synonym_terms() -> dict[tuple[str, ...], str]:
    return {
        tuple(map(stem, split_words(synonym))): stem(term)
        for term, synonyms in (FAULT_SYNONYMS | OTHER_SYNONYMS).items()
        for synonym in synonyms.split(", ")
    }


def to_terms(words: list[str]) -> list[str]:
    """Return the search terms for these words, in order. Where synonyms overlap, the longest is taken."""
    stems, terms = list(map(stem, words)), []
    while stems:
        phrases = (tuple(stems[:length]) for length in range(_MAX_SYNONYM_WORDS, 0, -1))
        phrase = next((phrase for phrase in phrases if phrase in _synonym_terms()), (stems[0],))
        terms.append(_synonym_terms().get(phrase, stems[0]))
        del stems[: len(phrase)]
    return terms


def terms_of(text: str) -> list[str]:
    """Return the search terms of a text, in order."""
    return to_terms(split_words(text))


FAULT_TERMS = frozenset(map(stem, [*FAULT_SYNONYMS, *_OTHER_FAULT_WORDS.split(), "0"]))
"""A text with none of these terms does not describe a fault."""


def correct_spelling(word: str, vocabulary: Collection[str]) -> str:
    """Return the word of `vocabulary` that `word` is a typing error for, or else `word` itself."""
    if word in vocabulary:
        return word
    for index in range(1, len(word) - 1):
        swapped = word[:index] + word[index + 1] + word[index] + word[index + 2 :]
        if swapped in vocabulary:
            return swapped
    if len(word) < _MIN_MISSPELT_LENGTH:
        return word
    candidates = [known for known in vocabulary if known[0] == word[0] and len(known) >= _MIN_MISSPELT_LENGTH]
    return next(iter(difflib.get_close_matches(word, candidates, n=1, cutoff=_MIN_SPELLING_SIMILARITY)), word)
