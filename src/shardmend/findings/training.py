"""The rules that only `shardmend.training` reports. It also reports some of the rules in `findings.causes`."""

from shardmend.findings.catalogue import rule

REPLICAS_DIVERGED = rule(
    "replicas-diverged",
    "error",
    "Weights or optimizer state differ between ranks that should hold identical copies. DDP only averages gradients, "
    "so the copies drift further apart with each step, and the loss looks normal.",
    "Load the optimizer on every rank, as `resume` does, and change weights in the same way on every rank.",
)
NON_FINITE_OUTPUT = rule(
    "guard-non-finite-output",
    "error",
    "The loss is NaN or infinite although the inputs are finite. The message names the first module whose output is "
    "NaN or infinite.",
    "Look for a division, a logarithm or an exponential in that module. In fp16, try bf16.",
)
NON_FINITE_GRADIENT = rule(
    "guard-non-finite-gradient",
    "error",
    "A gradient is NaN or infinite although the loss is finite. The message names the affected parameter that is "
    "nearest to the loss. The cause lies in that parameter's module, or in the operation just after it.",
    "Look for a square root, a norm or a logarithm at zero, or a `where` that hides a NaN.",
)
PADDING_IN_LOSS = rule(
    "guard-padding-in-loss",
    "warning",
    "Positions that the attention mask hides have labels. The model learns to predict padding, and the loss looks "
    "better than it is.",
    "Set the labels to -100 wherever the attention mask is 0.",
)
FIRST_LOSS = rule(
    "guard-first-loss",
    "warning",
    "An untrained classifier's loss is about the logarithm of the number of classes. If it is far higher, the "
    "outputs are too large or the loss is summed. If it is far lower, the labels leak into the input.",
    "Check the initialisation of the last layer, the loss's reduction, and the shift of the labels.",
)
CANNOT_OVERFIT = rule(
    "guard-cannot-overfit",
    "error",
    "The model cannot overfit even a single batch, so it will not learn the data either.",
    "Check that the labels match the inputs, that the loss suits the output, and that enough weights are trainable.",
)
TEMPLATE_MISMATCH = rule(
    "guard-template-mismatch",
    "warning",
    "A training sample is not formatted as the chat template will format a prompt, or has no loss on its end token.",
    "Build the samples with `apply_chat_template`, and tokenise them without adding special tokens again.",
)
MAY_DELETE_LAST_GOOD = rule(
    "guard-save-limit",
    "warning",
    "The Trainer deletes old checkpoints before anything has checked the new one.",
    "Raise `save_total_limit` to 2 or more.",
)
NOT_RESTORED = rule(
    "resume-not-restored",
    "warning",
    "Some training state is not in the checkpoint, or cannot be used on this number of ranks.",
)
OTHER_CHECKPOINT = rule(
    "save-other-checkpoint",
    "warning",
    "The run's folder already has a checkpoint of a later step, which `resume` would choose. Or `save` replaced a "
    "folder of the same name, and kept the old one because it has files that `save` did not write.",
    "Give each run a folder of its own.",
)
