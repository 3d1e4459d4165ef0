"""Symptoms of the loss: NaN, divergence and no progress."""

from shardmend.explain.symptoms.symptom import CHECK, LOGS, Cause, Symptom

SYMPTOMS = (
    Symptom(
        "nan-from-the-start",
        "The loss is NaN or 0 from the first step",
        examples=(
            "the loss is NaN from the start",
            "the loss is always 0",
            "the training loss is zero and the gradient norm is NaN",
            "NaN with fp16",
            "overflow, skipping steps and reducing the loss scale",
            "the gradients are zero or NaN at the start",
        ),
        causes=(
            Cause(
                "fp16-forward-nan",
                "The run uses fp16, the gradient norm is NaN too, and bf16 or fp32 works. The Trainer logs NaN as 0.0.",
                "fp16 NaN, NaN zero, NaN 0",
            ),
            Cause(
                "labels-all-masked",
                "The gradient norm is exactly 0, and a batch's labels are all -100.",
                "gradient zero, gradient 0, mask",
            ),
            Cause(
                "fp16-overflow-persistent",
                "The loss is finite, every step is skipped, and the loss scale falls to its minimum.",
                "loss scale, skip, overflow",
            ),
            Cause("inputs-unscaled", "Inputs or targets are in the hundreds or more."),
            Cause(
                "ckpt-bad-converter",
                "The weights came from `zero_to_fp32.py`, and already hold NaN or huge values.",
                "convert, resume",
            ),
        ),
        commands=(LOGS,),
    ),
    Symptom(
        "loss-explodes",
        "The loss or the gradients spike, explode or turn NaN",
        examples=(
            "the loss is NaN",
            "the loss suddenly becomes NaN",
            "the gradient norm is NaN",
            "the loss is finite and the gradient norm is NaN",
            "the loss grows",
            "the loss explodes halfway through",
            "training is unstable",
            "the loss curve has huge spikes",
            "the training loss keeps growing",
            "the loss looks wrong",
            "the loss value is very high",
            "gradients explode or vanish",
        ),
        causes=(
            Cause("loss-divergence", "The gradient norm and the loss climb for several steps first."),
            Cause(
                "nan-in-data",
                "A steady run turns NaN in one step, and with the same seed at the same step.",
                "data, dataset, random, sometimes",
            ),
            Cause("fp16-overflow-persistent", "The run uses fp16, and the loss scale keeps falling.", "fp16"),
            Cause(
                "guard-non-finite-gradient",
                "The loss is finite, and the gradient norm is not.",
                "gradient NaN, returned nan values",
            ),
            Cause("nonfinite-grad-norm", 'DeepSpeed crashes with "Got Long".', "got long"),
            Cause("fp16-forward-nan", "The run uses fp16, and the loss never was finite."),
            Cause(
                "recurrent-gradients", "The model is recurrent, and shorter sequences train well.", "RNN, RNN gradient"
            ),
        ),
        commands=(LOGS, CHECK),
        error_fragments=("got long", "returned nan values"),
    ),
    Symptom(
        "loss-does-not-fall",
        "The loss stays flat or oscillates, and the model does not learn",
        examples=(
            "the loss does not decrease",
            "training does not converge",
            "the loss is stuck at the same value",
            "the loss oscillates",
            "accuracy is flat",
            "the weights are not updated and the gradients are None",
            "the loss is negative or stays high",
            "convergence is slow",
        ),
        causes=(
            Cause("loss-not-decreasing", "The loss sits at ln(classes), or the logged learning rate is 0."),
            Cause(
                "learning-rate-off",
                "The model can overfit a single batch at another learning rate.",
                "oscillate, learning rate, slow",
            ),
            Cause(
                "no-grad-path",
                "`.grad` is None after `backward`, or nothing is trainable.",
                "not updated, gradient None",
            ),
            Cause("loop-step-missing", "There are gradients, and the weights are the same after a step."),
            Cause(
                "loss-unsuited",
                "The model ends in a softmax or a sigmoid, or the loss is negative.",
                "negative, softmax, sigmoid",
            ),
            Cause(
                "inputs-unscaled",
                "The loss starts in the thousands, or features differ in scale by orders of magnitude.",
                "high",
            ),
            Cause("recurrent-gradients", "The model is recurrent, and shorter sequences train well.", "RNN"),
        ),
        commands=(LOGS,),
    ),
)
