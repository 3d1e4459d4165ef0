"""A matrix that starts at zero is no damage, since training may never reach it."""

import torch
import transformers

import shardmend


def test_gemma_3_with_an_untrained_projector_is_healthy(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=sizes | {"vocab_size": 16, "num_key_value_heads": 1, "head_dim": 4},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    assert not model.model.multi_modal_projector.mm_input_projection_weight.any()
    model.save_pretrained(tmp_path)
    report = shardmend.check(tmp_path)
    assert report.complete
    assert report.status == "healthy"
