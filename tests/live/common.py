"""What the scripts that train with the real frameworks share. They run under torchrun, on CPU ranks."""

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

PROBE = torch.arange(3, 11).view(1, 8)


def llama(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 12, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=47, **sizes, **changes))
    with torch.no_grad():  # so that no two tensors are alike
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 50)
    return model


def loss_of(model, step):
    ids = torch.randint(47, (2, 6), generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    output = model(input_ids=ids, labels=ids)
    return getattr(output, "loss", output)


def record(folder, model, weights, checkpoint="checkpoint-2"):
    """Keep what the live process holds beside the run. Every rank calls it."""
    if hasattr(model, "config"):
        with torch.no_grad():
            logits = model(input_ids=PROBE).logits
    if dist.get_rank() == 0:
        save_file({name: tensor.detach().clone() for name, tensor in weights.items()}, folder / "truth.safetensors")
        if hasattr(model, "config"):
            save_file({"logits": logits}, folder / "logits.safetensors")
            getattr(model, "module", model).config.save_pretrained(folder / "run" / checkpoint)
    dist.barrier()
