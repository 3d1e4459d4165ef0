"""Knows which weights Transformers ties together, and therefore leaves out of a saved model."""

from collections.abc import Collection

from shardmend.models.config_match import match_config
from shardmend.models.families import Config, config_setting

_OUTPUT_EMBEDDINGS = (
    "lm_head.weight",
    "embed_out.weight",
    "proj_out.weight",
    "lm_head.decoder.weight",
    "cls.predictions.decoder.weight",
    "predictions.decoder.weight",
    "vocab_projector.weight",
)
_INPUT_EMBEDDINGS = ("shared.weight", "embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight")
_OUTPUT_BIASES = {
    "cls.predictions.decoder.bias": "cls.predictions.bias",
    "predictions.decoder.bias": "predictions.bias",
    "lm_head.decoder.bias": "lm_head.bias",
}


def ties_embeddings(config: Config) -> bool:
    """Return whether the model's output embedding is the same tensor as its input embedding."""
    return bool(config.get("tie_word_embeddings", config_setting(config, "tie_word_embeddings")))


def is_embedding_name(name: str) -> bool:
    """Return whether this is a usual name of an input or output embedding."""
    return name in _OUTPUT_EMBEDDINGS or f".{name}".endswith(tuple(f".{end}" for end in _INPUT_EMBEDDINGS))


def _input_embeddings(names: Collection[str]) -> list[str]:
    return [name for name in names if is_embedding_name(name) and name not in _OUTPUT_EMBEDDINGS]


def input_embedding(names: Collection[str]) -> str | None:
    """Return the input embedding's name, or None unless there is exactly one. An encoder and decoder share theirs."""
    candidates = [name for name in _input_embeddings(names) if name.endswith("shared.weight")] or _input_embeddings(
        names
    )
    return candidates[0] if len(candidates) == 1 else None


def tied_names(config: Config, names: Collection[str]) -> dict[str, str]:
    """Map each weight that `from_pretrained` ties to another one to that one. Empty if the ties are unknown."""
    if match := match_config(config, names):
        return {name: source for name, source in match.ties.items() if name in names and source in names}
    source = input_embedding(names)
    if source is None or not ties_embeddings(config):
        return {}
    tied = {
        name: source for name in [*_input_embeddings(names), *_OUTPUT_EMBEDDINGS] if name in names and name != source
    }
    return tied | {name: other for name, other in _OUTPUT_BIASES.items() if name in names and other in names}
