"""Knows what the layers of some families compute, which decides their activation memory and is in no shape.

The estimates for these families were compared with real training steps, or they share their code with one that was.
"""

from typing import Literal, NamedTuple

from shardmend.models.families import Config

Norm = Literal["rms", "rms_fp32", "layer", "layer_fp32", "weightless"]


class LayerTraits(NamedTuple):
    """Describes the forward pass of a family's layer."""

    norm: Norm = "rms"
    dropouts: tuple[str, ...] = ()
    """The config key of each dropout on the hidden states, once for each time that a layer applies it."""
    is_rotary: bool = True
    is_always_masked: bool = False
    """Whether attention is given an explicit mask even without a sliding window."""


_RESIDUAL = ("resid_pdrop",) * 2
LAYER_TRAITS = {
    **dict.fromkeys(("llama", "granite", "smollm3", "mistral", "qwen2", "qwen3", "glm", "glm4"), LayerTraits()),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "olmoe"), LayerTraits()),
    **dict.fromkeys(("olmo2", "olmo3", "gemma", "gemma2", "gemma3_text"), LayerTraits("rms_fp32")),
    **dict.fromkeys(("cohere", "cohere2"), LayerTraits("layer_fp32")),
    **dict.fromkeys(("gpt2", "gpt_bigcode"), LayerTraits("layer", _RESIDUAL, is_rotary=False)),
    "olmo": LayerTraits("weightless"),
    "phi3": LayerTraits("rms", _RESIDUAL),
    "phi": LayerTraits("layer", _RESIDUAL),
    "stablelm": LayerTraits("layer", ("hidden_dropout",)),
    "starcoder2": LayerTraits("layer", ("residual_dropout",) * 2),
    "gpt_neox": LayerTraits("layer", ("hidden_dropout",) * 2),
    "opt": LayerTraits("layer", ("dropout",) * 2),
    "falcon": LayerTraits("layer", ("hidden_dropout",), is_always_masked=True),
    "bert": LayerTraits("layer", ("hidden_dropout_prob",) * 2),
}


def saves_attention_scores(config: Config) -> bool:
    """Return whether attention saves a score for each head and pair of tokens.

    Multi-query Falcon gives torch one key head to broadcast, which no fused attention kernel supports.
    """
    is_multi_query = config.get("multi_query", True) and not config.get("new_decoder_architecture")
    return config.get("model_type") == "falcon" and bool(is_multi_query)
