"""What autograd keeps of a layer's forward pass, in bytes for each token.

Each term is a tensor that an operation in Transformers' code saves for its backward pass. A frozen weight needs no
gradient, so its operation saves less. Under autocast each linear layer saves a 16-bit copy of its own of an input
that arrives in fp32, and PEFT sends every input through fp32.
"""

from shardmend.preflight.memory.model import Layer, Model
from shardmend.preflight.memory.setup import Setup

_GELU_IN_STEPS = ("gelu_new", "gelu_fast", "gelu_accurate")
"""These are written as a formula, each step of which saves a tensor."""


def eager_scores_bytes(model: Model, setup: Setup) -> int:
    """What eager attention with a soft cap adds to a step: the capped scores, their softmax in fp32, and its cast."""
    layers = 1 if setup.checkpointing else len(model.layers)
    scores: int = setup.tokens * setup.seq_len * model.config["num_attention_heads"]
    return scores * (layers * (4 + 2 * setup.compute_bytes) + 8)  # the last two are gradients in fp32


class Activations:
    def __init__(self, model: Model, setup: Setup) -> None:
        self._model, self._setup, self._config = model, setup, model.config
        self._element = setup.compute_bytes
        self._has_adapters = setup.lora_rank > 0
        self.stream = 4 if setup.autocast and not self._has_adapters else self._element
        """The bytes of one element of the residual stream."""
        self._heads: int = self._config["num_attention_heads"]
        self._queries: int = self._heads * (self._config.get("head_dim") or model.width // self._heads)

    def _norm(self, width: int, input_bytes: int) -> int:
        if self._model.style.norm == "layer":
            return width * (4 if self._setup.autocast else input_bytes)
        if self._model.kind == "olmo":  # torch's own, on an fp32 copy
            return 4 * width
        if self._model.style.norm == "layer in fp32":  # centred twice, and scaled
            return width * (8 if self._has_adapters else 12)
        scaled = 4 if self._model.style.norm == "rms in fp32" else input_bytes
        return width * (4 + (0 if self._has_adapters else scaled))

    def _norms(self, layer: Layer) -> int:
        total = 2 * self._norm(self._model.width, self.stream) if self._model.kind == "olmo" else 0  # without weights
        for name, shape in layer.shapes.items():
            if len(shape) == 1 and name.endswith(".weight"):
                of_heads = {"q": self._queries, "k": self._keys(layer)}.get(name.removeprefix("self_attn.")[0])
                total += self._norm(of_heads, self._element) if of_heads else self._norm(shape[0], self.stream)
        return total

    def _keys(self, layer: Layer) -> int:
        if "self_attn.k_proj.weight" in layer.shapes:
            return layer.shapes["self_attn.k_proj.weight"][0]
        return (self._fused(layer) - self._queries) // 2 if self._fused(layer) else self._queries

    def _fused(self, layer: Layer) -> int:
        """The width of the one projection that gives queries, keys and values. 0 if there are three."""
        names = ("qkv_proj.weight", "query_key_value.weight", "c_attn.weight")
        return next((max(shape) for name, shape in layer.shapes.items() if name.endswith(names)), 0)

    def _inputs(self, layer: Layer) -> int:
        """The outputs of the norms, as the projections save them."""
        if self._setup.autocast:
            copies = (1 if self._fused(layer) else 3) + (2 if "mlp.gate_proj.weight" in layer.shapes else 1)
        else:
            copies = 1 if self._norm_count(layer) == 1 else 2
        return copies * self._element * self._model.width

    def _norm_count(self, layer: Layer) -> int:
        return sum(shape == (self._model.width,) and name.endswith(".weight") for name, shape in layer.shapes.items())

    def _scores(self) -> int:
        return 4 * self._heads * self._setup.seq_len * self._model.keeps_scores

    def _attention(self, layer: Layer) -> int:
        queries, keys, length = self._queries, self._keys(layer), self._setup.seq_len
        if self._model.keeps_scores:  # queries, keys and values for every head in fp32, and the output
            return self._scores() + (12 + self._element) * queries
        # With a mask, Transformers repeats the keys and values for every head, and the kernel keeps the mask.
        is_masked = self._model.kind == "falcon" or length >= (layer.window or length + 1)
        repeats = is_masked and keys < queries
        keys = queries if repeats else keys
        # The values are a view that keeps the whole fused projection alive. GPT-2 rotates nothing, so all three are.
        values = self._fused(layer) if self._fused(layer) and not repeats else keys
        rotated = 0 if self._model.style.shapes_like == "gpt2" else queries + keys
        outputs = 2 if self._setup.autocast and self._has_adapters else 1
        return self._element * (rotated + values + outputs * queries + length * is_masked) + 4 * self._heads

    def inner_width(self, layer: Layer) -> int:
        """Of the MLP that every token takes."""
        names = ("down_proj.weight", "fc2.weight", "dense_4h_to_h.weight", "mlp.c_proj.weight", "output.dense.weight")
        found = [shape for name, shape in layer.shapes.items() if name.endswith(names) and "attention" not in name]
        return found[0][0] * found[0][1] // self._model.width if found else 0

    def _mlp(self, layer: Layer) -> int:
        activation = self._config.get("hidden_act") or self._model.style.activation
        inner = self.inner_width(layer)
        if (
            self._model.style.norm != "layer" or "mlp.gate_proj.weight" in layer.shapes
        ):  # gate, its activation, up, and their product
            return 4 * self._element * inner
        if activation in _GELU_IN_STEPS:  # autocast runs `pow`, and so all that follows it, in fp32
            return (16 if self._setup.autocast else 5 * self._element) * inner
        shares_output = activation == "relu" and not (self._setup.autocast and self._has_adapters)
        return (1 if shares_output else 2) * self._element * inner

    def _experts(self, layer: Layer) -> int:
        """For each of a token's experts: the token, the gated MLP, and the output before and after sorting."""
        if "mlp.experts.down_proj" not in layer.shapes:
            return 0
        _, width, inner = layer.shapes["mlp.experts.down_proj"]
        # Autocast leaves the grouped product in the type of its weights.
        return int(self._config["num_experts_per_tok"]) * self.stream * (3 * width + 4 * inner)

    def saved(self, layer: Layer) -> int:
        masks = sum(bool(self._config.get(key)) for key in self._model.style.dropouts) * self._model.width
        low_rank = self._element * self._setup.lora_rank * sum(len(shape) == 2 for shape in layer.shapes.values())
        parts = (self._norms, self._inputs, self._attention, self._mlp, self._experts)
        return sum(part(layer) for part in parts) + masks + low_rank

    def in_flight(self, layer: Layer) -> int:
        """The gradients that are alive together while the backward pass is in the MLP, or in unfused attention."""
        # An adapter adds a gradient of its input, which under autocast goes back through fp32.
        per_inner = 2 * self._element + self._has_adapters * (6 if self._setup.autocast else self._element)
        in_mlp = per_inner * self.inner_width(layer) + self._experts(layer) // 3
        in_attention = 2 * self._scores() - self._mlp(layer)  # whose tensors are freed by then
        return max(in_mlp, in_attention) + self.stream * self._model.width

    def after_layers(self) -> int:
        """The last norm, and the input of the head."""
        width = self._model.width
        return self._norm(width, self.stream) + (0 if self._has_adapters else self._element * width)
