"""Causes that no command can detect from files. Only `explain` and the troubleshooting guide suggest them."""

from shardmend.findings.catalogue import rule
from shardmend.findings.finding import Rule


def _advice(rule_id: str, explanation: str, fix: str) -> Rule:
    return rule(rule_id, "note", explanation, fix)


ECHO = _advice(
    "echo-of-another-error",
    "The message only reports that another rank has failed. `ChildFailedError`, `Killing subprocess` and most "
    'NCCL errors are of this kind, and the launcher\'s "Root Cause" can name the wrong rank.',
    "Look for the first error in the output of all ranks. With torchrun, `--tee 3 --log-dir DIR` saves it.",
)
SLURM_HOSTFILE = _advice(
    "slurm-hostfile",
    "DeepSpeed's launcher does not read SLURM's allocation. Without a hostfile it warns, and uses one node.",
    "Write a line `HOST slots=GPUS` for each host of `scontrol show hostnames`, and pass `--hostfile`. Or start "
    "torchrun with srun.",
)

LEARNING_RATE = _advice(
    "learning-rate-off",
    "The learning rate is too high, so that the loss oscillates or rises, or too low, so that it barely changes.",
    "Train for a few hundred steps at each power of ten from 1e-6 to 1e-2. Use a third to a tenth of the lowest "
    "rate that diverges, with a warm-up.",
)
INPUTS_UNSCALED = _advice(
    "inputs-unscaled",
    "Inputs or regression targets are far from unit scale, so no single learning rate suits all weights.",
    "Standardise each feature by the training set's mean and standard deviation. For a pretrained model, use its "
    "own preprocessing.",
)
LOSS_UNSUITED = _advice(
    "loss-unsuited",
    "The loss function does not match the output of the last layer, or the shape or range of the targets.",
    "Give `CrossEntropyLoss` and `BCEWithLogitsLoss` raw logits, and `NLLLoss` log-probabilities. For `MSELoss`, make "
    "the two shapes equal: [N, 1] against [N] is broadcast.",
)
STEP_MISSING = _advice(
    "loop-step-missing",
    "The training loop omits `zero_grad()` or `step()`, or the optimizer was not given the model's current parameters.",
    "Build the optimizer after the model is changed and wrapped. Compare one weight before and after a step.",
)
RECURRENT_GRADIENTS = _advice(
    "recurrent-gradients",
    "The gradient of a recurrent network explodes or vanishes, as each time step multiplies it by the same matrix.",
    "Clip the gradient norm at about 1, use an LSTM or GRU, unroll fewer steps, and detach the state between batches.",
)
OVERFITTING = _advice(
    "overfitting",
    "The model memorises its training samples, and gets worse on new data.",
    "Keep the checkpoint with the best validation loss. Train for fewer epochs, or add data, weight decay or dropout.",
)
METRIC_UNSUITED = _advice(
    "metric-unsuited",
    "The metric does not measure what you want, as with accuracy on rare classes, or is computed wrongly.",
    "Score a constant prediction for comparison, and look at each class's precision and recall. Leave padding out, "
    "and gather predictions from all ranks.",
)
DATA_LEAKAGE = _advice(
    "data-leakage",
    "The validation set shares samples with the training set, or an input feature reveals the label.",
    "Remove duplicates, split by user, document or time, and fit all preprocessing on the training set only.",
)
EVAL_MODE = _advice(
    "eval-mode-missing",
    "The model is evaluated in training mode, so dropout is on and batch norm uses each batch's own statistics.",
    "Call `model.eval()`, and evaluate under `torch.no_grad()`, which also saves activation memory.",
)
ADAPTER_NOT_APPLIED = _advice(
    "adapter-not-applied",
    "The base model is used without its LoRA adapter, or the adapter's names match none of its layers.",
    "Load the adapter with `PeftModel.from_pretrained`, or merge it with `shardmend merge RUN OUT --as lora-merged`.",
)
RANK_COUNT = _advice(
    "rank-count-changes-result",
    "The number of ranks affects the global batch size, the sample order, the dropout masks and the summation order.",
    "Keep micro batch x accumulation x ranks equal, and average the loss over the tokens of all ranks. The loss "
    "curves will be close, but never identical.",
)
NONDETERMINISM = _advice(
    "nondeterministic-kernels",
    "Some GPU kernels sum in a varying order, and seeding torch does not seed NumPy or Python.",
    "Seed torch, NumPy and Python, call `torch.use_deterministic_algorithms(True)`, turn `cudnn.benchmark` off, and "
    "set `CUBLAS_WORKSPACE_CONFIG=:4096:8`. The Trainer's `full_determinism` does this. It slows training down.",
)

CUDNN_BENCHMARK = _advice(
    "cudnn-benchmark",
    "`torch.backends.cudnn.benchmark` times the convolution kernels again for each input shape. A model without "
    "convolutions gains nothing from it.",
    "Turn it on if all batches have one shape, and off if shapes vary or runs have to be repeatable.",
)
SLOW_INTERCONNECT = _advice(
    "slow-interconnect",
    "Communication between the GPUs or nodes takes longer than the computation of a step.",
    "Use more gradient accumulation, and check that NCCL uses the fast link. ZeRO++ helps only at stage 3, across "
    "nodes, with slow links or small batches: first set `zero_hpz_partition_size` to the number of GPUs per node.",
)
SAMPLER_MISSING = _advice(
    "sampler-missing",
    "Every rank reads the whole data set, so more ranks only repeat the same work.",
    "Use a `DistributedSampler` and call its `set_epoch`, or pass the loader through `accelerator.prepare`.",
)
GPU_UNDERUSED = _advice(
    "gpu-underused",
    "The GPU is underused: the batch is too small, the model runs in fp32, or values are often copied to the CPU.",
    "Use bf16 and fused attention, raise the micro batch, and call `.item()` only on the steps that you log.",
)

NATIVE_CRASH = _advice(
    "native-crash",
    "Native code crashed without a Python traceback. Often an extension was built for a different torch or CPU.",
    "Run with `PYTHONFAULTHANDLER=1` to see the call, then rebuild or reinstall the library that it is in.",
)
KERNEL_FAULT = _advice(
    "kernel-fault",
    "A GPU kernel failed. Kernels run asynchronously, so the traceback points to a later, unrelated call.",
    "Run with `CUDA_LAUNCH_BLOCKING=1` to see the real call, or run one batch on the CPU. If it is a fused kernel, "
    "try without it.",
)
