"""Save a mixture of experts of about 0.9 GB in its live form, and beside it a base model in the form of the Hub.

    python make_experts.py FOLDER experts|transposed-experts

Qwen3-MoE's experts are unstacked and split when they are saved. Those of Qwen3-VL-MoE are transposed on the Hub.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

TEXT = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 48, "num_hidden_layers": 2, "vocab_size": 512}


def build(kind):
    if kind == "experts":
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**TEXT))
    vision = {"depth": 1, "deepstack_visual_indexes": [], "out_hidden_size": TEXT["hidden_size"]}
    config = transformers.Qwen3VLMoeConfig(text_config=TEXT, vision_config=vision)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def main(folder, kind):
    with torch.device("meta"):
        model = build(kind)
    torch.manual_seed(0)
    state = {name: torch.rand(tensor.shape, dtype=torch.bfloat16) for name, tensor in model.state_dict().items()}
    dcp.save({"model": state}, checkpoint_id=folder / "checkpoint/pytorch_model_fsdp_0", no_dist=True)
    model.config.save_pretrained(folder / "checkpoint")
    if kind == "transposed-experts":
        model.config.save_pretrained(folder / "base")
        on_hub = {name: tensor.mT.contiguous() for name, tensor in state.items() if ".experts." in name}
        save_file(state | on_hub, folder / "base/model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
