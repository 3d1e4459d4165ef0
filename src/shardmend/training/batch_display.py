"""Implements `show_batch`, which shows the tokens of a batch that the model is trained on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from shardmend.findings import training as rules
from shardmend.findings.causes import numerics
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import printable, shorten
from shardmend.training import batches
from shardmend.training.batches import IGNORED

_QUESTION, _ANSWER = "QUESTION", "ANSWER"
_MARKS = "\u00ab", "\u00bb"


@dataclass(frozen=True)
class BatchDisplay:
    """A batch as text, with the findings about it. `print` shows both."""

    text: str
    findings: tuple[Finding, ...]

    def __str__(self) -> str:
        return "\n".join(
            [
                self.text,
                *(f"{finding.severity}: {printable(finding.message)} [{finding.id}]" for finding in self.findings),
            ]
        )


def show_batch(batch: Mapping[str, Any], tokenizer: Any, *, rows: int = 2) -> BatchDisplay:
    """Return the first rows as text, with the tokens that carry loss between guillemets.

    Every row is also compared with the tokenizer's chat template.
    """
    ids = batch["input_ids"].tolist()
    labels = batch["labels"].tolist() if "labels" in batch else ids
    masks = (
        batch["attention_mask"].tolist() if batch.get("attention_mask") is not None else [[1] * len(row) for row in ids]
    )
    findings = list(batches.padding_findings(batches.count_labels(dict(batch), labels_match_mask=True)))
    lines = []
    for number, row in enumerate(zip(ids, labels, masks, strict=True)):
        tokens = [
            (token, label != IGNORED)
            for token, label, is_attended in zip(*row, strict=True)
            if is_attended or label != IGNORED
        ]
        spans = [
            (has_loss, _text(tokenizer, [token for token, _ in run]))
            for has_loss, run in groupby(tokens, lambda pair: pair[1])
        ]
        if number < rows:
            text = "".join(printable(text).join(_MARKS) if has_loss else printable(text) for has_loss, text in spans)
            lines.append(
                f"row {number} ({sum(has_loss for _, has_loss in tokens)} of {len(tokens)} tokens carry loss): {text}"
            )
        known = {finding.fix or finding.id for finding in findings}
        findings += [
            finding
            for finding in _evaluate(number, tokens, spans, tokenizer)
            if (finding.fix or finding.id) not in known
        ]
    return BatchDisplay("\n".join(lines), tuple(findings))


def _text(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _evaluate(
    number: int, tokens: list[tuple[int, bool]], spans: list[tuple[bool, str]], tokenizer: Any
) -> Iterator[Finding]:
    if not any(has_loss for _, has_loss in tokens):
        yield numerics.LABELS_ALL_MASKED(f"No token of row {number} carries loss.", severity="warning")
        return
    if tokenizer.bos_token_id is not None and [token for token, _ in tokens[:2]] == [tokenizer.bos_token_id] * 2:
        yield rules.TEMPLATE_MISMATCH(
            f"Row {number} starts with {tokenizer.bos_token} twice.",
            fix="Tokenise the template's text with add_special_tokens=False.",
        )
    if getattr(tokenizer, "chat_template", None):
        yield from _check_template(number, tokens, spans, tokenizer)


def _check_template(
    number: int, tokens: list[tuple[int, bool]], spans: list[tuple[bool, str]], tokenizer: Any
) -> Iterator[Finding]:
    """Report a row that lacks the template's generation prompt, or has no loss on its end-of-turn token."""
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    prompt = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([question, answer], tokenize=False)
    opening, closing = (
        _plain(tokenizer, prompt.rpartition(_QUESTION)[2]),
        _plain(tokenizer, whole.rpartition(_ANSWER)[2]),
    )
    if opening not in "".join(_text(tokenizer, [token for token, _ in tokens]).split()):
        shown = shorten(prompt.rpartition(_QUESTION)[2], 80)
        yield rules.TEMPLATE_MISMATCH(f"Row {number} lacks {shown!r}, with which the chat template ends each prompt.")
    if closing and not any(closing in "".join(text.split()) for has_loss, text in spans if has_loss):
        message = (
            f"Row {number} has no loss on {whole.rpartition(_ANSWER)[2].strip()!r}, so it does not teach the "
            "model to stop."
        )
        yield rules.TEMPLATE_MISMATCH(
            message, fix="Keep the end of the answer among the labels, even if it is also the padding token."
        )


def _plain(tokenizer: Any, text: str) -> str:
    """Return text as it looks after tokenizing and decoding, without spaces, because those may move."""
    return "".join(_text(tokenizer, tokenizer.encode(text, add_special_tokens=False)).split())
