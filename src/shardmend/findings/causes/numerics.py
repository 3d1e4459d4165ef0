"""Causes in a run's numbers, types and data."""

from shardmend.findings.catalogue import rule

FP16_OVERFLOW_PERSISTENT = rule(
    "fp16-overflow-persistent",
    "error",
    "Gradients overflow fp16 at every loss scale, so every step is skipped. An overflow now and then is healthy.",
    "Train in bf16, or in fp32. If it goes on, lower the learning rate.",
    nonfinite_gradients=True,
)
FP16_FORWARD_NAN = rule(
    "fp16-forward-nan",
    "error",
    "The forward pass overflows fp16 from the first step, as with models that were pretrained in bf16. The Trainer "
    "logs such a NaN loss as 0.0.",
    "Train in bf16 or fp32, and keep the softmax and the loss in fp32.",
    corrupts_weights=True,
)
LOSS_DIVERGENCE = rule(
    "loss-divergence",
    "error",
    "The loss was falling, then the gradients exploded and it climbed.",
    "Go back to a checkpoint from before the climb, with a lower learning rate, a warm-up and gradient clipping.",
    corrupts_weights=True,
)
LOSS_NOT_DECREASING = rule(
    "loss-not-decreasing",
    "error",
    "The loss is finite and stays flat: nothing is being learned.",
    "Check the learning rate, its schedule and the labels. Then try to overfit one batch.",
)
NO_GRAD_PATH = rule(
    "no-grad-path",
    "error",
    "The loss does not depend on any trainable parameter. LoRA with reentrant gradient checkpointing does this.",
    "Call `model.enable_input_require_grads()` or checkpoint with `use_reentrant=False`. Check what is frozen or "
    "detached.",
)
NONFINITE_GRAD_NORM = rule(
    "nonfinite-grad-norm",
    "error",
    "The gradients are NaN or infinite. ZeRO-1 and ZeRO-2 with offload (DeepSpeed 0.13.2 to 0.17.0) mark that with "
    'an integer, and then fail with "Got Long". It is not a problem of types.',
    "Find the source of the bad gradients: upgrading only removes the crash. After a resume, check the weights, "
    "since `zero_to_fp32.py` of 0.16.0 wrote uninitialised memory.",
    nonfinite_gradients=True,
)
IDS_CAST_TO_HALF = rule(
    "ids-cast-to-half",
    "error",
    "Token ids were cast to 16-bit floats before the embedding. DeepSpeed's `fp16.auto_cast`, which Accelerate "
    "turns on, did that before 0.15.3.",
    "Set `fp16.auto_cast` to false, pass `input_ids=` by keyword, or upgrade to DeepSpeed 0.15.3 or later. You can "
    "keep fp16.",
    same_fault_as=("auto-cast-halves-ids",),
)
DTYPE_MISMATCH = rule(
    "dtype-mismatch",
    "error",
    "An operation got two different float types, usually an fp32 input and 16-bit weights.",
    "Cast the input, or the odd layer, to the model's dtype.",
)
FP16_PARAMS_UNSCALE = rule(
    "fp16-params-unscale",
    "error",
    "Trainable weights are stored in fp16, and the gradient scaler needs them in fp32.",
    "Load the model in fp32 (with LoRA, cast only the trainable weights), or train in bf16.",
)
BF16_UNSUPPORTED = rule(
    "bf16-unsupported",
    "error",
    "The GPU is older than Ampere and has no bf16 or tf32.",
    "Use fp16 or fp32, and turn tf32 off as well.",
)
DEVICE_MISMATCH = rule(
    "device-mismatch",
    "error",
    "One operation got tensors on two devices.",
    "Move the batch or buffer to this rank's device. If only library code is involved, change that library's version.",
)
LABELS_ALL_MASKED = rule(
    "labels-all-masked",
    "error",
    "Every label is -100, so there is no loss and no gradient.",
    "Match the response template as it is tokenised in context, and do not truncate the answer away. Print one "
    "batch's labels.",
)
NAN_IN_DATA = rule(
    "nan-in-data",
    "error",
    "A steady run turned NaN in one step: a sample holds NaN or infinity, or its normalisation makes one.",
    "Find that step's batch, filter the sample, and guard divisions and logarithms in the preprocessing.",
    corrupts_weights=True,
)
PAD_TOKEN_MISSING = rule(
    "pad-token-missing",
    "error",
    "The tokenizer or the model has no padding token.",
    "Set `tokenizer.pad_token` and `model.config.pad_token_id`. If you reuse the end token, mask padding by position.",
)
INDEX_OUT_OF_RANGE = rule(
    "index-out-of-range",
    "error",
    "A token, position or class id is outside its table. On a GPU the Python error that follows names an unrelated "
    "call.",
    "Call `resize_token_embeddings(len(tokenizer))`, truncate to the model's length, or correct the number of "
    "classes. One batch on the CPU shows the place.",
)
RAGGED_BATCH = rule(
    "ragged-batch",
    "error",
    "Samples of unequal length were stacked into one batch.",
    "Use a collator that pads the inputs and the labels, such as `DataCollatorForSeq2Seq`, and truncate.",
)
