"""Each of the guard's checks, with a fault that it catches and a near miss, in one process."""

import copy
import itertools
import mmap
import pickle
import time

import pytest
import torch
import transformers
from torch import nn

from shardmend import ShardmendError
from shardmend.training import Guard, ShardmendCallback, TrainingFault, resume, save, trends

from live.common import llama

INPUTS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(16) % 10
IDS = torch.arange(3, 15).view(2, 6)


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 10))


class Run:
    def __init__(self, model, optimizer=None, **options):
        self.model, self.optimizer = model, optimizer or torch.optim.Adam(model.parameters(), 0.03)
        self.guard = Guard(model, self.optimizer, **options)

    def step(self, inputs=INPUTS, targets=TARGETS, factor=1):
        return self.finish(nn.functional.cross_entropy(self.model(inputs), targets) * factor)

    def finish(self, loss):
        loss.backward()
        self.guard.check(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @property
    def found(self):
        return [(finding.id, finding.severity) for finding in self.guard.findings]


def raises(name, words):
    return pytest.raises(TrainingFault, match=words, check=lambda fault: [f.id for f in fault.findings] == [name])


def test_a_non_finite_input_is_named_with_its_step():
    run = Run(classifier())
    run.step()
    with raises("nan-in-data", "Step 2: The input argument 0"):
        run.step(INPUTS.index_fill(0, torch.tensor(3), torch.nan))
    assert run.found == [("nan-in-data", "error")]


def test_the_search_for_a_module_leaves_buffers_and_random_state_alone():
    run = Run(classifier())
    run.model[3].bias.data[2] = torch.inf
    (loss := nn.functional.cross_entropy(run.model(INPUTS), TARGETS)).backward()
    before = copy.deepcopy([torch.get_rng_state(), *run.model.buffers()])
    with raises("guard-non-finite-output", r"3 \(Linear\) is the first module.*Its weights are not finite either"):
        run.guard.check(loss)
    assert all(map(torch.equal, before, [torch.get_rng_state(), *run.model.buffers()]))


def test_the_fault_may_lie_in_any_of_a_steps_forward_passes():
    run = Run(classifier())
    with raises("nan-in-data", "argument 0"):
        run.finish(nn.functional.cross_entropy(run.model(INPUTS * torch.nan) + run.model(INPUTS), TARGETS))


def test_a_loss_that_breaks_outside_the_model_is_told_from_masked_labels():
    run = Run(classifier())
    with raises("guard-non-finite-output", "Look at how it is computed"):
        run.finish(run.model(INPUTS).log().mean())
    (run := Run(classifier())).step(targets=TARGETS * 0 - 100, factor=0.5)
    assert run.found == [("labels-all-masked", "warning")]
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize(
    ("ids", "name", "words"),
    [(IDS.half(), "ids-cast-to-half", "torch.float16"), (IDS + 40, "index-out-of-range", "54 is outside.*47 rows")],
)
def test_bad_ids_are_named_before_the_lookup(ids, name, words):
    with raises(name, words):
        Run(llama()).model(input_ids=ids)


def test_loss_on_padding_is_a_warning_that_can_be_raised_or_ignored():
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    run = Run(llama())
    run.finish(run.model(input_ids=IDS, attention_mask=mask, labels=IDS).loss)
    assert run.found == [("guard-padding-in-loss", "warning")]
    run = Run(llama(), raise_on=["guard-padding-in-loss"])
    run.finish(run.model(input_ids=IDS, attention_mask=mask, labels=IDS.masked_fill(mask == 0, -100)).loss)
    with raises("guard-padding-in-loss", "2 of 12 unmasked labels"):
        run.finish(run.model(input_ids=IDS, attention_mask=mask, labels=IDS).loss)
    run = Run(llama(), ignore=["guard-padding-in-loss"])
    run.finish(run.model(input_ids=IDS, attention_mask=mask, labels=IDS).loss)
    assert run.found == []


def test_an_encoders_mask_and_dropped_layers_are_no_fault():
    sizes = dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"), 1)
    config = transformers.BartConfig(vocab_size=47, d_model=8, encoder_layerdrop=1.0, **sizes)
    run = Run(transformers.BartForConditionalGeneration(config))
    run.finish(run.model(input_ids=IDS, attention_mask=IDS % 2, labels=IDS).loss)
    assert run.found == []


def test_a_ctc_loss_is_not_held_against_guessing():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.Wav2Vec2Config(conv_dim=[4], conv_stride=[2], conv_kernel=[2], **sizes)
    run = Run(transformers.Wav2Vec2ForCTC(config))
    run.finish(run.model(INPUTS.view(1, -1), labels=IDS[:1]).loss)
    assert run.found == []


def test_an_optimizer_has_to_hold_the_models_parameters():
    with raises("optimizer-state-mismatch", "6 tensors from outside the model"):
        Run(classifier(), torch.optim.Adam(classifier().parameters())).step()
    model = classifier()
    run = Run(model, torch.optim.Adam(model[:3].parameters()))
    run.step()
    assert (run.found, run.guard.findings[0].tensors) == (
        [("optimizer-state-mismatch", "warning")],
        ("3.weight", "3.bias"),
    )


def test_a_detached_layer_is_named_and_a_frozen_one_is_not():
    model = classifier()
    model[0].register_forward_hook(lambda _, __, output: output.detach())
    (run := Run(model)).step()
    assert run.found == [("no-grad-path", "warning")]
    assert run.guard.findings[0].tensors == ("0.weight", "0.bias")
    model[0].requires_grad_(False)
    (run := Run(model)).step()
    assert run.found == []


def test_a_scaler_may_skip_steps_but_not_for_ever():
    run = Run(classifier(), scaler=torch.amp.GradScaler("cpu"))
    run.model[3].weight.register_hook(lambda gradient: gradient * torch.inf)
    run.optimizer.step = lambda: None
    for _ in range(100):
        (loss := run.model(INPUTS).sum()).backward()  # a micro batch is no step
        run.guard.check(loss)
        run.step()
    with raises("fp16-overflow-persistent", "101 steps in a row"):
        run.step()


@pytest.mark.parametrize(("gain", "found"), [(1, []), (50, [("guard-first-loss", "warning")])])
def test_the_first_loss_is_compared_with_guessing(gain, found):
    model = classifier()
    model[3].weight.data *= gain
    (run := Run(model)).step()
    assert run.found == found


@pytest.mark.parametrize(("is_spoilt", "found"), [(False, []), (True, [("ckpt-weights-not-restored", "warning")])])
def test_the_loss_after_a_resume_is_compared_with_those_before(is_spoilt, found, tmp_path):
    run = Run(classifier())
    for _ in range(60):
        run.step()
    save(tmp_path, run.model, run.optimizer, step=60)
    run = Run(classifier())
    resume(tmp_path, run.model, run.optimizer)
    if is_spoilt:
        run.model[3].reset_parameters()
    run.step()
    assert run.found == found
    assert all(finding.message.startswith("Step 61: ") for finding in run.guard.findings)


@pytest.mark.parametrize(("factors", "found"), [([1e3, 1], []), ([1e3, 1e4], [("loss-divergence", "warning")])])
def test_a_gradient_norm_that_stays_high_is_told_from_a_spike(factors, found):
    run = Run(classifier())
    for factor in [1] * 10 + factors:
        run.step(factor=factor)
    assert run.found == found


@pytest.mark.skipif(not trends.used_bytes(torch.device("cpu")), reason="needs /proc")
@pytest.mark.parametrize(("leaking_steps", "found"), [(2, []), (25, [("oom-leak", "warning")])])
def test_memory_that_climbs_in_every_step_is_told_from_a_warm_up(leaking_steps, found):
    run, kept = Run(classifier()), []
    for step in range(25):
        kept.append(mmap.mmap(-1, 2 << 20))  # fresh pages, whatever the allocator still holds
        kept[-1].write(bytes(2 << 20) * (step < leaking_steps))
        run.step()
    assert run.found == found


@pytest.mark.parametrize(("waits", "found"), [([9] + [0] * 24, []), ([1] * 25, [("dataloader-bound", "warning")])])
def test_waiting_before_every_step_is_told_from_one_evaluation(waits, found, monkeypatch):
    run = Run(classifier())
    for now in itertools.accumulate(waits):
        monkeypatch.setattr(time, "perf_counter", lambda now=now: now)
        run.step()
    assert run.found == found


def test_a_guarded_model_can_be_copied_pickled_and_compiled_whole():
    run = Run(nn.Sequential(nn.Embedding(47, 10)))
    for twin in (copy.deepcopy(run.model), pickle.loads(pickle.dumps(run.model))):
        with pytest.raises(IndexError):
            twin(IDS + 100)
    assert torch.equal(torch.compile(run.model, backend="eager", fullgraph=True)(IDS), run.model(IDS))
    run.guard.close()
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in run.model.modules())


def test_an_unknown_id_to_ignore_is_refused():
    with pytest.raises(ShardmendError, match="No finding has the id padding"):
        Run(classifier(), ignore="padding")


def test_without_the_loss_a_bad_output_is_found_through_its_gradients():
    run = Run(classifier())
    run.model[0].bias.data[0] = torch.nan
    run.model(INPUTS).sum().backward()
    with raises("guard-non-finite-output", r"0 \(Linear\)"):
        run.guard.check()


def test_a_masked_batch_with_a_finite_loss_stops_the_run_only_when_it_is_the_rule():
    run, batch = Run(llama()), {"input_ids": IDS, "labels": IDS * 0 - 100, "num_items_in_batch": 5}
    for _ in range(9):
        run.finish(run.model(**batch).loss)
    assert run.found == [("labels-all-masked", "warning")]
    with raises("labels-all-masked", "Step 10: "):
        run.finish(run.model(**batch).loss)


def test_a_label_outside_the_vocabulary_is_named_before_the_loss_crashes():
    run = Run(llama())
    run.finish(run.model(input_ids=IDS, labels=IDS * 0 + 46).loss)
    with raises("index-out-of-range", "label 47 is outside"):
        run.model(input_ids=IDS, labels=IDS * 0 + 47)


class Tagger(nn.Module):
    """Called by position, and it casts its ids back."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(47, 47)

    def forward(self, input_ids, attention_mask, labels):
        return nn.functional.cross_entropy(self.embedding(input_ids.long()).transpose(1, 2), labels)


def test_arguments_by_position_are_known_by_their_names():
    run = Run(Tagger(), raise_on="guard-padding-in-loss")
    with raises("guard-padding-in-loss", "6 of 12"):
        run.finish(run.model(IDS, IDS % 2, IDS))
    with raises("ids-cast-to-half", "input_ids arrives as torch.bfloat16"):
        run.model(IDS.bfloat16(), IDS, IDS)
    run.model.embedding.weight.data[3] = torch.nan
    with raises("guard-non-finite-output", "embedding"):
        run.finish(run.model(IDS, torch.full((6, 6), -torch.inf), IDS))


@pytest.mark.parametrize(("padding", "found"), [(1, []), (4, [("guard-padding-in-loss", "warning")])])
def test_padding_in_the_loss_is_seen_without_a_mask(padding, found):
    run, ids = Run(llama(pad_token_id=2)), IDS.clone()
    ids[0, -padding:] = 2
    run.finish(run.model(input_ids=ids, labels=ids).loss)
    assert run.found == found


def test_a_bad_input_is_named_although_the_loss_is_finite():
    run = Run(nn.Sequential(nn.Linear(1, 10), nn.Tanh()))
    with raises("nan-in-data", "argument 0"):
        run.step(INPUTS[:, :1].index_fill(0, torch.tensor(3), torch.inf))


def test_any_of_several_tensors_in_one_argument_may_be_the_bad_one():
    run = Run(classifier())
    run.model[0].register_forward_pre_hook(lambda _, args: sum(args[0]))
    with raises("nan-in-data", "argument 0"):
        run.step([INPUTS * torch.nan, INPUTS])


def test_a_model_that_enters_fp16_by_itself_may_overflow():
    model = classifier()
    inner = torch.autocast("cpu", torch.float16)(model.forward)
    model.forward = lambda inputs: inner(inputs).float()
    run = Run(model)
    ((loss := nn.functional.cross_entropy(model(INPUTS), TARGETS)) * 2.0**30).backward()
    run.guard.check(loss)
    assert (run.found, model[3].weight.grad.isfinite().all()) == ([], False)


@pytest.mark.parametrize(("idle_steps", "found"), [(2, []), (3, [("no-grad-path", "warning")])])
def test_a_layer_that_loses_its_gradient_later_is_told(idle_steps, found):
    (run := Run(classifier())).step()
    with run.model[0].register_forward_hook(lambda _, __, output: output.detach()):
        for _ in range(idle_steps):
            run.step()
    run.step()
    assert run.found == found


def test_experts_by_any_name_may_get_no_token():
    model = nn.ModuleDict({"router": nn.Linear(4, 1), "ffns": nn.ModuleList(nn.Linear(4, 10) for _ in range(2))})
    model.forward = lambda inputs: model.ffns[0](inputs) * model.router(inputs)
    (run := Run(model)).step()
    assert run.found == []


def test_finite_gradients_whose_norm_overflows_are_told():
    (run := Run(classifier())).step(factor=1e30)
    assert run.found == [("loss-divergence", "warning")]


def test_the_callback_sees_an_explosion_that_the_trainer_clips(tmp_path):
    model, callback = llama(), ShardmendCallback()
    settings = {"max_steps": 10, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": []}
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=rows, callbacks=[callback]
    )
    model.lm_head.weight.register_hook(lambda gradient: gradient * (1e4 if trainer.state.global_step > 6 else 1))
    trainer.train()
    assert [(found.id, found.message[:7]) for found in callback.findings] == [("loss-divergence", "Step 9:")]


def test_a_loss_that_reaches_no_parameter_stops_the_run():
    run = Run(classifier())
    with raises("no-grad-path", "any trainable parameter"):
        run.finish(run.model(INPUTS).detach().requires_grad_().sum())


def test_gradients_that_are_used_up_inside_the_backward_pass_are_no_fault():
    model = classifier()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda held: setattr(held, "grad", None))
    run = Run(model)
    for _ in range(5):
        run.step()
    assert run.found == []


def test_an_optimizer_over_fp32_copies_of_the_weights_does_not_stop_the_run():
    model = classifier().bfloat16()
    run = Run(model, torch.optim.Adam([nn.Parameter(parameter.float()) for parameter in model.parameters()]))
    run.step(INPUTS.bfloat16())
    assert run.found == [("optimizer-state-mismatch", "warning")]


def test_masked_batches_late_in_a_run_stop_it_only_after_a_hundred():
    (run := Run(classifier())).step()
    for _ in range(99):
        run.step(targets=TARGETS * 0 - 100)
    with raises("labels-all-masked", "100 batches in a row"):
        run.step(targets=TARGETS * 0 - 100)


def test_a_scaler_may_skip_an_infinite_loss_but_not_for_ever():
    scaler = torch.amp.GradScaler("cpu")
    run = Run(classifier(), scaler=scaler)

    def step():
        loss = run.model(INPUTS).square().sum() * torch.inf
        scaler.scale(loss).backward()
        run.guard.check(loss)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()

    for _ in range(9):
        step()
    assert run.found == [("guard-non-finite-output", "warning")]
    with raises("guard-non-finite-output", "The loss is not finite"):
        step()


def test_an_embedding_whose_weight_was_swapped_for_a_larger_one_takes_the_new_ids():
    run = Run(nn.Sequential(nn.Embedding(4, 10)))
    run.model[0].weight.data = torch.zeros(20, 10)
    run.finish(run.model(IDS).sum())
    assert run.found == []


def test_several_optimizers_hold_the_model_between_them_and_count_one_step():
    model = classifier()
    optimizers = [torch.optim.Muon([model[0].weight]), torch.optim.AdamW(list(model.parameters())[1:])]
    guard = Guard(model, optimizers)
    for _ in range(2):
        model(INPUTS).square().mean().backward()
        guard.check()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert guard.findings == []
    (loss := model(INPUTS * torch.nan).sum()).backward()
    with raises("nan-in-data", "Step 3: "):
        guard.check(loss)


@pytest.mark.parametrize("broken", ["batches.input_findings", "gradients.norm_of", "trends.used_bytes"])
def test_a_failure_of_the_guard_itself_does_not_stop_the_run(broken, monkeypatch):
    monkeypatch.setattr(f"shardmend.training.{broken}", lambda *_, **__: 1 / 0)
    run = Run(llama())
    for _ in range(3):
        run.finish(run.model(input_ids=IDS, labels=IDS).loss)
    assert len(run.guard.findings) == 1
    assert "goes on without it. ZeroDivisionError" in run.guard.findings[0].message
