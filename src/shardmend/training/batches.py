"""Checks the token ids, the labels and the padding of a batch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardmend.findings import training as rules
from shardmend.findings.causes import numerics
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import format_count
from shardmend.training import live

IGNORED = -100
_PADDING_RUN = 4
"""This many padding tokens in a row are padding, even if the same token also marks the end of a text."""


def ids_findings(name: str, ids: Any, rows: int) -> Iterator[Finding]:
    """Check the ids that are about to be looked up in the embedding `name`."""
    ids = live.local(ids)
    if ids.is_floating_point():
        yield numerics.IDS_CAST_TO_HALF(f"The ids for {name} arrive as {ids.dtype}.", tensors=[name])
    elif ids.numel():
        low, high = torch.stack(torch.aminmax(ids)).tolist()
        if low < 0 or high >= rows:
            message = f"The id {low if low < 0 else high} is outside {name}, which has {rows:,} rows."
            yield numerics.INDEX_OUT_OF_RANGE(message, tensors=[name])


def vocabulary_of(model: Any) -> int | None:
    """Return an upper bound for the labels of a Transformers language model, or None for another model.

    It covers the embeddings too, because a model may mask ids that only its embedding has.
    """
    try:
        head = getattr(model.get_output_embeddings(), "out_features", 0)
    except (AttributeError, NotImplementedError):
        return None
    rows = (module.num_embeddings for name, module in model.named_modules() if _embeds_tokens(name, module))
    return max([head, *rows]) if head else None


def _embeds_tokens(name: str, module: Any) -> bool:
    return isinstance(module, torch.nn.Embedding) and "pos" not in name and not name.endswith("wpe")


def input_findings(inputs: dict[str, Any], vocabulary: int | None, *, has_stock_loss: bool) -> Iterator[Finding]:
    """Check the inputs of a model with embeddings. A custom loss may accept labels outside the vocabulary."""
    ids, labels = inputs.get("input_ids"), inputs.get("labels")
    if ids is not None and ids.dtype in (torch.float16, torch.bfloat16):
        yield numerics.IDS_CAST_TO_HALF(f"input_ids arrives as {ids.dtype}.", tensors=["input_ids"])
    if vocabulary is None or labels is None or not labels.numel() or labels.is_floating_point():
        return
    if (high := int(labels.max())) >= vocabulary:
        message = f"The label {high} is outside the model's vocabulary of {vocabulary:,}."
        yield numerics.INDEX_OUT_OF_RANGE(
            message, tensors=["labels"], severity="error" if has_stock_loss else "warning"
        )


class LabelCounts(NamedTuple):
    """Counts of the labels in a batch."""

    counted: int
    """The number of positions that contribute to the loss."""
    on_padding: int
    padded_rows: int = 0
    """The number of rows whose labels end in padding tokens. It is counted only if there is no attention mask."""


def count_labels(
    inputs: dict[str, Any], *, labels_match_mask: bool, padding_id: int | None = None
) -> LabelCounts | None:
    """Count the labels of a batch. `labels_match_mask` is false for an encoder-decoder, whose mask is the encoder's."""
    labels, mask = inputs.get("labels"), inputs.get("attention_mask")
    if labels is None or labels.is_floating_point() or not labels.numel():
        return None
    has_loss = labels != IGNORED
    if not labels_match_mask or mask is None or mask.shape != labels.shape or labels.ndim != 2:
        if padding_id is None or labels.ndim != 2 or labels.shape[1] <= _PADDING_RUN:
            return LabelCounts(int(has_loss.sum()), 0)
        total, rows = torch.stack([has_loss.sum(), (labels[:, -_PADDING_RUN:] == padding_id).all(1).sum()]).tolist()
        return LabelCounts(total, 0, rows)
    return LabelCounts(*torch.stack([has_loss.sum(), (has_loss & (mask.to(labels.device) == 0)).sum()]).tolist())


def padding_findings(labels: LabelCounts | None) -> Iterator[Finding]:
    """Report padding that contributes to the loss."""
    if labels and labels.on_padding:
        yield rules.PADDING_IN_LOSS(
            f"{labels.on_padding:,} of {labels.counted:,} unmasked labels are at padding positions."
        )
    elif labels and labels.padded_rows:
        message = (
            f"In {format_count(labels.padded_rows, 'row')} of the batch, the labels end in a run of padding tokens."
        )
        yield rules.PADDING_IN_LOSS(message, fix="Set the labels of padding to -100.")
