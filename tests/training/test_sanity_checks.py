import copy

import pytest
import tokenizers
import torch
import transformers
from torch import nn

from shardmend.training import TrainingFault, can_overfit, preflight, show_batch

from live.common import llama
from support.oracle import assert_same

IDS = torch.arange(3, 15).view(2, 6)
TEMPLATE = (
    "<s> {% for m in messages %}<{{m.role}}> {{m.content}} </s> {% endfor %}{{'<assistant>' * add_generation_prompt}}"
)


def test_a_machine_with_no_gpu_is_stopped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TrainingFault, match=r"sees no GPU.*\[no-gpu\]"):
        preflight()


def test_more_ranks_than_gpus_are_stopped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(TrainingFault, match="local rank 2, and the machine shows 2"):
        preflight()


def test_a_model_that_learns_is_left_as_it_was():
    model = llama(attention_dropout=0.1).eval()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert can_overfit(model, {"input_ids": IDS, "labels": IDS})
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random)
    assert (model.training, {parameter.grad for parameter in model.parameters()}) == (False, {None})


def test_a_softmax_before_the_cross_entropy_cannot_overfit():
    model = nn.Sequential(nn.Linear(6, 10), nn.Softmax(1))
    result = can_overfit(model, torch.eye(6), lambda m, x: nn.functional.cross_entropy(m(x), torch.arange(6)), lr=0.1)
    assert (bool(result), result.findings[0].id) == (False, "guard-cannot-overfit")


def shown(text):
    """Words in brackets carry loss."""
    words = ["?", "<s>", "</s>", "<user>", "<assistant>", "Answer:", "hi", "there"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=TEMPLATE)
    ids = torch.tensor([[words.index(word.strip("[]")) for word in text.split()]])
    counts = torch.tensor([[word.startswith("[") for word in text.split()]])
    return show_batch({"input_ids": ids, "labels": ids.masked_fill(~counts, -100)}, tokenizer)


def test_a_batch_is_shown_with_the_tokens_that_carry_loss():
    text = str(shown("<s> <user> hi </s> <assistant> [there] [</s>]"))
    assert text == "row 0 (2 of 7 tokens carry loss): <s> <user> hi </s> <assistant>\u00abthere </s>\u00bb"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<s> <s> <user> hi </s> <assistant> [there] [</s>]", "starts with <s> twice"),
        ("<s> hi Answer: [there] [</s>]", "with which the chat template ends each prompt"),
        ("<s> <user> hi </s> <assistant> [there] </s>", "teach the model to stop"),
        ("<s> <user> hi </s> <assistant> there </s>", "No token of row 0 carries loss"),
    ],
)
def test_a_batch_is_compared_with_the_chat_template(text, words):
    (finding,) = shown(text).findings
    assert words in finding.message
