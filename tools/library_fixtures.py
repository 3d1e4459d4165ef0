"""Make the tests' checkpoints of diffusers and Sentence Transformers: `python tools/library_fixtures.py`.

Install those two libraries first. The tests themselves do not need them.
"""

import shutil
import tempfile
from pathlib import Path

import accelerate
import diffusers
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

DATA = Path(__file__).parents[1] / "tests/data"


def save_diffusers_checkpoint(folder):
    """Train for one step, and save with the hook that diffusers' training scripts register."""
    accelerator = accelerate.Accelerator(cpu=True)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [2]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=1, add_attention=False, **blocks)
    average = diffusers.EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config)

    def save_models(models, weights, output):
        average.save_pretrained(Path(output) / "unet_ema")
        models[0].save_pretrained(Path(output) / "unet")
        weights.pop()

    accelerator.register_save_state_pre_hook(save_models)
    unet, optimizer = accelerator.prepare(unet, torch.optim.SGD(unet.parameters(), lr=0.1, momentum=0.9))
    accelerator.backward(unet(torch.randn(1, 3, 4, 4), 1).sample.square().mean())
    optimizer.step()
    accelerator.save_state(folder)


def save_sentence_model(folder):
    """Save a model with two dense layers, and beside it the state dict that a training checkpoint would hold."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world"]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as base:
        config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=8, **sizes)
        transformers.BertModel(config).save_pretrained(base)
        transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(base)
        layers = [modules.Transformer(base), modules.Pooling(8, "cls"), modules.Dense(8, 6), modules.Dense(6, 4)]
        model = sentence_transformers.SentenceTransformer(modules=[*layers, modules.Normalize()], device="cpu")
    model.save(str(folder / "saved"), create_model_card=False)
    torch.save(model.state_dict(), folder / "state_dict.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, save in {"diffusers/checkpoint-1": save_diffusers_checkpoint, "sentence": save_sentence_model}.items():
        shutil.rmtree(DATA / name, ignore_errors=True)
        save(DATA / name)
