"""Causes that no file shows. No command finds them: `explain` and the troubleshooting guide offer them."""

from shardmend.findings.catalogue import rule

ECHO = rule(
    "echo-of-another-error",
    "note",
    "The message only reports that some rank had failed. `ChildFailedError`, `Killing subprocess` and most NCCL "
    'errors are such echoes, and the launcher\'s "Root Cause" can name the wrong rank.',
    "Look for the first error in the output of all ranks. With torchrun, `--tee 3 --log-dir DIR` keeps each rank's.",
)
SLURM_HOSTFILE = rule(
    "slurm-hostfile",
    "note",
    "DeepSpeed's launcher does not read SLURM's allocation. Without a hostfile it warns, and uses one node.",
    "Write a line `HOST slots=GPUS` for each host of `scontrol show hostnames`, and pass `--hostfile`. Or start "
    "torchrun with srun.",
)

LEARNING_RATE = rule(
    "learning-rate-off",
    "note",
    "The learning rate does not suit the model. Too high, the loss jumps about or climbs. Too low, it barely moves.",
    "Sweep it: a few hundred steps at each power of ten from 1e-6 to 1e-2. Take a third to a tenth of the lowest rate "
    "that diverges, with a warm-up.",
)
INPUTS_UNSCALED = rule(
    "inputs-unscaled",
    "note",
    "Inputs or regression targets are far from unit scale, so no one learning rate suits all weights.",
    "Standardise each feature by the training set's mean and deviation. For a pretrained model, use its own "
    "preprocessing.",
)
LOSS_UNSUITED = rule(
    "loss-unsuited",
    "note",
    "The loss expects another output than the last layer gives, or targets of another shape or range.",
    "Give `CrossEntropyLoss` and `BCEWithLogitsLoss` raw logits, and `NLLLoss` log-probabilities. For `MSELoss`, make "
    "the two shapes equal: [N, 1] against [N] is broadcast.",
)
STEP_MISSING = rule(
    "loop-step-missing",
    "note",
    "The loop leaves out `zero_grad()` or `step()`, or its optimizer holds other parameters than the model uses.",
    "Build the optimizer after the model is changed and wrapped. Compare one weight before and after a step.",
)
RECURRENT_GRADIENTS = rule(
    "recurrent-gradients",
    "note",
    "A recurrent net multiplies its gradient by the same matrix at each time step, so it explodes or vanishes.",
    "Clip the norm at about 1, use an LSTM or a GRU, unroll fewer steps, and detach the state between batches.",
)
OVERFITTING = rule(
    "overfitting",
    "note",
    "The model learns its training samples by heart, and gets worse on others.",
    "Keep the checkpoint with the best validation loss. Train for fewer epochs, or add data, weight decay or dropout.",
)
METRIC_UNSUITED = rule(
    "metric-unsuited",
    "note",
    "The metric does not measure what you want, as with accuracy on rare classes, or is computed wrongly.",
    "Score a constant prediction for comparison, and look at each class's precision and recall. Leave padding out, "
    "and gather predictions from all ranks.",
)
DATA_LEAKAGE = rule(
    "data-leakage",
    "note",
    "The validation set shares samples with the training set, or an input gives its label away.",
    "Remove duplicates, split by user, document or time, and fit all preprocessing on the training set only.",
)
EVAL_MODE = rule(
    "eval-mode-missing",
    "note",
    "The model is evaluated in training mode, so dropout is on and batch norm uses each batch's own statistics.",
    "Call `model.eval()`, and evaluate under `torch.no_grad()`, which also spares the activations' memory.",
)
ADAPTER_NOT_APPLIED = rule(
    "adapter-not-applied",
    "note",
    "The base model is used without its LoRA adapter, or the adapter's names match none of its layers.",
    "Load it with `PeftModel.from_pretrained`, or write one model with `shardmend merge RUN OUT --as lora-merged`.",
)
RANK_COUNT = rule(
    "rank-count-changes-result",
    "note",
    "Another number of ranks changes the global batch, the order of samples, the dropout masks and the order of sums.",
    "Keep micro batch x accumulation x ranks equal, and average the loss over the tokens of all ranks. Expect close "
    "curves, never equal bits.",
)
NONDETERMINISM = rule(
    "nondeterministic-kernels",
    "note",
    "Some GPU kernels add in an order that varies, and a seed for torch covers neither NumPy nor Python.",
    "Seed all three, call `torch.use_deterministic_algorithms(True)`, set `CUBLAS_WORKSPACE_CONFIG=:4096:8`, and turn "
    "`cudnn.benchmark` off. The Trainer's `full_determinism` does this. It costs speed.",
)

CUDNN_BENCHMARK = rule(
    "cudnn-benchmark",
    "note",
    "`torch.backends.cudnn.benchmark` times the convolution kernels anew for each input shape. A model without "
    "convolutions gains nothing from it.",
    "Turn it on if all batches have one shape, and off if shapes vary or runs have to be repeatable.",
)
SLOW_INTERCONNECT = rule(
    "slow-interconnect",
    "note",
    "The links between the GPUs or nodes take longer to carry a step's traffic than the GPUs take to compute it.",
    "Accumulate more, and see that NCCL uses the fast link. ZeRO++ helps only at stage 3, across nodes, with slow "
    "links or small batches: begin with `zero_hpz_partition_size` set to the GPUs of a node.",
)
SAMPLER_MISSING = rule(
    "sampler-missing",
    "note",
    "Every rank reads the whole data set, so more ranks only repeat the same work.",
    "Use a `DistributedSampler` and call its `set_epoch`, or pass the loader through `accelerator.prepare`.",
)
GPU_UNDERUSED = rule(
    "gpu-underused",
    "note",
    "A step does too little at once, computes in fp32, or keeps stopping to hand values to the CPU.",
    "Use bf16 and fused attention, raise the micro batch, and call `.item()` only on the steps that you log.",
)

NATIVE_CRASH = rule(
    "native-crash",
    "note",
    "Compiled code crashed, so Python could not say where. Often an extension does not fit this torch or CPU.",
    "Run with `PYTHONFAULTHANDLER=1` to see the call, then rebuild or reinstall the library that it is in.",
)
KERNEL_FAULT = rule(
    "kernel-fault",
    "note",
    "A GPU kernel failed. Kernels run behind the Python code, so the traceback names a later, innocent call.",
    "Run with `CUDA_LAUNCH_BLOCKING=1` to see the real call, or run one batch on the CPU. If it is a fused kernel, "
    "try without it.",
)
