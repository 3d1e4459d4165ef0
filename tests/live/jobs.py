"""Training jobs that use only the stock frameworks. ranks.py runs them.

Each may `load` a checkpoint, trains up to step `until` on a fixed global batch, and may `save` after step SAVE_AT.
It returns every step's loss, and the weights and moments that it held when it had loaded or saved.
"""

import collections
import contextlib
import functools
import importlib
import os
import signal
import sys
from pathlib import Path

import accelerate
import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from common import llama
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from train_deepspeed import Odd, mostly_frozen, tied
from transformers import Trainer

SAVE_AT = 2
SAMPLES = 12
ROWS = torch.randint(47, (10 * SAMPLES, 6), generator=torch.Generator().manual_seed(0))
MOMENTS = ("exp_avg", "exp_avg_sq")

torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))]).step()  # imports much of torch, before the fork


def lora():
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(llama(), settings)


def experts():
    """Its class asks for the routers to be kept in fp32."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    routing = {"n_routed_experts": 2, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    config = transformers.Glm4MoeConfig(vocab_size=47, **sizes, **heads, **routing, experts_implementation="eager")
    return transformers.Glm4MoeForCausalLM(config)


def norms():
    """It has two vectors with names that say nothing, of which the Trainer decays only the one."""
    model = llama()
    model.model.norm = torch.nn.Identity()
    layers = {"first": torch.nn.LayerNorm(12), "second": torch.nn.RMSNorm(12), "out": model.lm_head}
    model.lm_head = torch.nn.Sequential(collections.OrderedDict(layers))
    return model


def neox():
    """Transformers saves its `lm_head` as `embed_out`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=47, **sizes))


MODELS = {
    "neox": neox,
    "llama": llama,
    "tied": tied,
    "frozen": mostly_frozen,
    "odd": Odd,
    "lora": lora,
    "experts": experts,
    "norms": norms,
}


def run(function, arguments):
    """`function` is one of this module's, or `module.function` for a module beside it."""
    module, _, function = function.rpartition(".")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # plain gloo, with nothing to compile
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    result = arguments.pop("result")
    answer = getattr(importlib.import_module(module or __name__), function)(**arguments)
    if dist.get_rank() == 0:
        torch.save(answer, result)
    dist.barrier()


def groups_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    vectors = [p for p in trained if p.ndim == 1]
    return [{"params": [p for p in trained if p.ndim > 1]}, *[{"params": vectors, "weight_decay": 0.0}] * bool(vectors)]


def optimizer_of(model):
    optimizer = torch.optim.AdamW(groups_of(model), 0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def rows_of(step, part, parts):
    rows = ROWS[step * SAMPLES : (step + 1) * SAMPLES].chunk(dist.get_world_size() * parts)
    return rows[dist.get_rank() * parts + part]


def loss_of(model, step, part=0, parts=1):
    ids = rows_of(step, part, parts)
    output = model(input_ids=ids, labels=ids)
    return getattr(output, "loss", output)


def mean(losses):
    total = torch.stack([loss.detach().float() for loss in losses]).mean()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def held_by_torch(model, optimizer):
    moments = {
        f"{n}.{key}": whole(optimizer.state[p][key])
        for n, p in model.named_parameters()
        if p.requires_grad
        for key in MOMENTS
    }
    return {
        "weights": {name: whole(tensor) for name, tensor in model.state_dict().items()},
        "moments": moments,
        "steps": {int(state["step"]) for state in optimizer.state.values()},
        "lr": optimizer.param_groups[0]["lr"],
    }


def by_address(wrapper, parameter, key):
    """DeepSpeed's own accessors are wrong under round_robin_gradients."""
    index = next(i for i, group in enumerate(wrapper.bit16_groups) if any(p is parameter for p in group))
    start = (parameter.data_ptr() - wrapper.bit16_groups_flat[index].data_ptr()) // parameter.element_size()
    master = wrapper.single_partition_of_fp32_groups[index]
    own = (wrapper.optimizer.state[master][key] if key else master).detach()
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return torch.cat(parts)[start : start + parameter.numel()].view(parameter.shape)


def full(wrapper, parameter, key=None):
    if hasattr(wrapper, "round_robin_gradients"):
        return by_address(wrapper, parameter, key)
    return whole(safe_get_full_optimizer_state(parameter, key) if key else safe_get_full_fp32_param(parameter))


def held_by_deepspeed(engine):
    wrapper, weights = engine.optimizer, {}
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([tensor]):
            weights[name] = whole(tensor)
        if tensor.requires_grad:
            working, weights[name] = weights[name], full(wrapper, tensor)
            assert torch.equal(weights[name].to(working.dtype), working), name
    trained = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    return {
        "weights": weights,
        "moments": {f"{name}.{key}": full(wrapper, p, key) for name, p in trained for key in MOMENTS},
        "steps": {int(state["step"]) for state in wrapper.optimizer.state.values()},
        "lr": wrapper.optimizer.param_groups[0]["lr"],
        "scale": getattr(getattr(wrapper, "loss_scaler", None), "cur_scale", 1),
    }


def zero_config(stage, zero=(), **more):
    layout = {"stage": stage, "reduce_bucket_size": 20_000, "stage3_param_persistence_threshold": 0, **dict(zero)}
    return {"zero_optimization": layout, "gradient_clipping": 1.0, **more}


def zero(stage, model="llama", config=(), micro_batch=1, load=None, save=None, until=5):
    network, answer = MODELS[model](), {"losses": {}}
    optimizer, scheduler = optimizer_of(network)
    settings = zero_config(stage, **dict(config), train_batch_size=SAMPLES, train_micro_batch_size_per_gpu=micro_batch)
    engine = deepspeed.initialize(model=network, optimizer=optimizer, lr_scheduler=scheduler, config=settings)[0]
    if load:
        answer["client"] = engine.load_checkpoint(load)[1].get("client")
        answer |= held_by_deepspeed(engine)
    for step in range(engine.global_steps, until):
        losses = []
        for part in range(parts := engine.gradient_accumulation_steps()):
            losses.append(loss_of(engine, step, part, parts))
            engine.backward(losses[-1])
            engine.step()
        answer["losses"][step] = mean(losses)
        if save and step + 1 == SAVE_AT:
            engine.save_checkpoint(save, client_state={"client": {"seen": torch.arange(3), "tags": {"a"}}})
            answer |= held_by_deepspeed(engine)
    return answer


def zero_rates(config, load=None, save=None):
    """It returns the learning rate of each step, under the scheduler that `config` names."""
    network, rates = llama(), []
    optimizer = torch.optim.AdamW(groups_of(network), 0.01)
    settings = zero_config(2, train_batch_size=SAMPLES, **config)
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)[0]
    if load:
        engine.load_checkpoint(load)
    for step in range(engine.global_steps, 5):
        rates.append(engine.get_lr())
        engine.backward(loss_of(engine, step))
        engine.step()
        if save and step + 1 == SAVE_AT:
            engine.save_checkpoint(save)
    return rates


def steps_of(model, optimizer, scheduler, until, answer, on_save):
    for step in range(scheduler.last_epoch, until):
        loss = loss_of(model, step)
        loss.backward()
        answer["losses"][step] = mean([loss])
        if hasattr(model, "clip_grad_norm_"):
            model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step + 1 == SAVE_AT:
            on_save()
    return answer


def fsdp2(model="llama", load=None, save=None, until=5, replicas=None):
    """With `replicas` it saves as verl does, and otherwise with DCP."""
    network, answer, ranks = MODELS[model](), {"losses": {}}, dist.get_world_size()
    shape = {"ddp": replicas, "fsdp": ranks // replicas} if (replicas or 1) > 1 else {"fsdp": ranks}
    mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
    for unit in (*network.model.layers, network):
        fsdp.fully_shard(unit, mesh=mesh)
    optimizer, scheduler = optimizer_of(network)

    def state():
        weights, moments = get_state_dict(network, optimizer)
        return {"model": weights, "optimizer": moments, "lr_scheduler": scheduler.state_dict()}

    def on_save():
        if save:
            as_verl(save, network, network, optimizer, scheduler) if replicas else dcp.save(state(), checkpoint_id=save)
            answer.update(held_by_torch(network, optimizer))

    if load:
        dcp.load(loaded := state(), checkpoint_id=load)
        set_state_dict(network, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        scheduler.load_state_dict(loaded["lr_scheduler"])
        answer |= held_by_torch(network, optimizer)
    return steps_of(network, optimizer, scheduler, until, answer, on_save)


def as_verl(folder, network, wrapped, optimizer, scheduler):
    Path(folder).mkdir(parents=True, exist_ok=True)
    states = {
        "model": wrapped.state_dict(),
        "optim": optimizer.state_dict(),
        "extra_state": {"lr_scheduler": scheduler.state_dict()},
    }
    for stem, state in states.items():
        torch.save(state, f"{folder}/{stem}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        network.config.save_pretrained(f"{folder}/huggingface")


def fsdp1(save, style, use_orig_params):
    """`style` is verl or local."""
    # On a CPU, FSDP1's offloading frees or aliases live memory.
    fsdp._flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()
    unflatten = fsdp._optim_utils._unflatten_orig_param_states
    fsdp._optim_utils._unflatten_orig_param_states = lambda *arguments: unflatten(*arguments[:5], False)
    network, answer, wrapper, kinds = llama(), {"losses": {}}, fsdp.FullyShardedDataParallel, fsdp.StateDictType
    policy = fsdp.wrap.ModuleWrapPolicy({type(network.model.layers[0])})
    model = wrapper(network, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def on_save():
        with wrapper.state_dict_type(model, kinds.SHARDED_STATE_DICT if style == "verl" else kinds.LOCAL_STATE_DICT):
            if style == "verl":
                as_verl(save, network, model, optimizer, scheduler)
            else:
                network.config.save_pretrained(save)
                dist.barrier()
                torch.save(model.state_dict(), f"{save}/pytorch_model_fsdp_rank{dist.get_rank()}.bin")
        configs = fsdp.FullStateDictConfig(), fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
        with wrapper.state_dict_type(model, kinds.FULL_STATE_DICT, *configs):
            answer["weights"] = {name: whole(tensor) for name, tensor in model.state_dict().items()}
            state = wrapper.optim_state_dict(model, optimizer)["state"]
        answer["moments"] = {f"{name}.{key}": whole(held[key]) for name, held in state.items() for key in MOMENTS}

    return steps_of(model, optimizer, scheduler, SAVE_AT, answer, on_save)


def ddp(load, model="llama", until=5):
    network = MODELS[model]()
    optimizer, scheduler = optimizer_of(network)
    for name, holder in (("pytorch_model.bin", network), ("optimizer.pt", optimizer), ("scheduler.pt", scheduler)):
        holder.load_state_dict(torch.load(f"{load}/{name}", weights_only=True))
    answer = {"losses": {}} | held_by_torch(network, optimizer)
    return steps_of(
        torch.nn.parallel.DistributedDataParallel(network), optimizer, scheduler, until, answer, lambda: None
    )


def allow_fsdp_on_cpu():
    original = accelerate.state.AcceleratorState.__init__

    def init(self, *arguments, **options):
        original(self, *arguments, **options)
        if options.get("fsdp_plugin") is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, options["fsdp_plugin"]
            accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.FSDP

    accelerate.state.AcceleratorState.__init__ = init


def trainer_backend(backend, config):
    """The Trainer's arguments for ddp, fsdp, or a ZeRO stage."""
    options = {"use_cpu": True}
    if backend == "fsdp":
        allow_fsdp_on_cpu()
        layout = {
            "version": 2,
            "state_dict_type": "SHARDED_STATE_DICT",
            "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
        }
        options |= {"fsdp": "full_shard auto_wrap", "fsdp_config": layout}
    elif backend != "ddp":  # without a GPU, Accelerate picks no backend for DeepSpeed
        accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_CPU)
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        options = {"deepspeed": zero_config(backend, **dict(config), **dict.fromkeys(automatic, "auto"))}
    return options


def trainer(out, backend, micro_batch, accumulation, model="llama", config=(), load=None, line=None, **changes):
    """`line` is a printed `Resume:` line, to run in place of the call that would `load`."""
    options, answer = trainer_backend(backend, config), {}
    arguments = transformers.TrainingArguments(
        out,
        max_steps=5,
        save_steps=SAVE_AT,
        logging_steps=1,
        learning_rate=0.01,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo",
        dataloader_pin_memory=False,
        **options | changes,
    )

    class Record(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            answer.setdefault("first step", state.global_step)
            answer.setdefault("rates", []).append([group["lr"] for group in loop.optimizer.param_groups])
            if state.global_step == SAVE_AT:
                inner = functools.partial(held_by_torch, loop.model, getattr(loop.optimizer, "optimizer", None))
                answer.update(held_by_deepspeed(loop.model_wrapped) if "deepspeed" in options else inner())

    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    loop = Trainer(model=MODELS[model](), args=arguments, train_dataset=rows, callbacks=[Record()])
    if line:
        exec(line, {"trainer": loop, "torch": torch})
    else:
        loop.train(resume_from_checkpoint=load)
    start = SAVE_AT if load or line else 0
    logged = [entry for entry in loop.state.log_history if "loss" in entry and entry["step"] > start]
    return answer | {"losses": {entry["step"] - 1: entry["loss"] for entry in logged}}


def killed_while_saving(step, **options):
    """The Trainer's job, in which rank 1 dies with half of its shard of `step` on the disk."""
    save = torch.save

    def dying(state, path, *arguments, **keywords):
        save(state, path, *arguments, **keywords)
        if f"global_step{step}/" in str(path) and "optim" in str(path) and dist.get_rank() == 1:
            os.truncate(path, os.path.getsize(path) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = dying
    return trainer(**options)
