"""Defines the findings of `drift`, which compares each tensor across the checkpoints of a run."""

from shardmend.findings.catalogue import rule

_RESUME_EARLIER = "Unless that was intended, resume from a checkpoint before that step."

NON_FINITE = rule(
    "drift-non-finite",
    "error",
    "A tensor holds NaN or infinite values from this checkpoint on.",
    "Resume from a checkpoint before that step. `shardmend doctor` looks for the cause in the logs.",
)
EXPLODED = rule(
    "drift-exploded",
    "warning",
    "A tensor grew far more than the same tensor in the other layers, or than it ever had before. Normalization "
    "layers can hide this from the loss for a long time.",
    f"{_RESUME_EARLIER} Check the tensor's learning rate and weight decay, and any code that writes to it.",
)
REINITIALIZED = rule(
    "drift-reinitialized",
    "warning",
    "A tensor has lost its earlier values: it is unrelated to them, or has shrunk to almost nothing. A resume with "
    "`strict=False` does this to a renamed tensor, and so does a call of `init_weights` after loading.",
    f"{_RESUME_EARLIER} Check that loading reports no missing keys.",
)
JUMPED = rule(
    "drift-jumped",
    "warning",
    "A tensor moved many times further between two checkpoints than its peers did, and than it ever had before.",
    "Look at the loss and the gradient norm between those checkpoints, and at any code that writes to the tensor.",
)
NOT_TRAINING = rule(
    "drift-not-training",
    "warning",
    "A tensor is in the optimizer, but it does not change, or changes only by weight decay. It gets no gradient, its "
    "learning rate is zero, or its updates are too small for a 16-bit weight.",
    "Look for a `detach`, a `no_grad` or an unused module, and check the learning rate of the tensor's group.",
)
MOMENTS_RESET = rule(
    "drift-moments-reset",
    "warning",
    "Adam's state was not carried over from the previous checkpoint: its step count started again, or its second "
    "moments fell faster than beta2 allows. A resume that loads only the weights does this.",
    "Restore the optimizer's state when you resume. If you reset it on purpose, warm the learning rate up again.",
)
DEAD_EXPERT = rule(
    "drift-dead-expert",
    "warning",
    "An expert of a mixture-of-experts layer has stopped training while the others go on, because the router sends "
    "it no tokens.",
    "Check that the load-balancing loss is on. In Transformers, it needs `output_router_logits=True`.",
)
FROZEN = rule(
    "drift-frozen",
    "note",
    "Some tensors do not change, and nothing shows that they should. They were probably frozen on purpose.",
)
SKIPPED = rule(
    "drift-skipped",
    "warning",
    "A checkpoint was left out of the comparison, because it is damaged, unfinished or unreadable.",
)
UNCHECKED = rule("drift-unchecked", "note", "Something was not compared. The message says what, and why.")
