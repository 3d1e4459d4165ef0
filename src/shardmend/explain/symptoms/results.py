"""Symptoms of a run that finishes but produces a bad model."""

from shardmend.explain.symptoms.symptom import CHECK, DIFF, Cause, Symptom

SYMPTOMS = (
    Symptom(
        "garbage-output",
        "The trained model gives garbage, or acts as if untrained",
        examples=(
            "the model generates garbage",
            "the output is wrong after converting or merging",
            "the model never stops generating and repeats itself",
            "the LoRA adapter has no effect at inference",
            "model quality is worse or different after merging LoRA",
            "the output is the same as the base model's",
            "inference is worse or different after I save and reload the model",
        ),
        causes=(
            Cause("ckpt-key-prefix", 'Loading warns that weights are "newly initialized" or missing.'),
            Cause(
                "ckpt-bad-converter",
                "The model came from `zero_to_fp32.py`, and differs from its checkpoint.",
                "convert",
            ),
            Cause(
                "script-mismatch-ignored",
                "The model only loads with `ignore_mismatched_sizes=True`.",
                "FSDP, DeepSpeed",
            ),
            Cause(
                "guard-template-mismatch",
                "The text is fluent, but never ends or ignores the prompt's format.",
                "never stops, repeat, EOS, template, chat",
            ),
            Cause(
                "adapter-not-applied",
                "The run used LoRA, and the answers are those of the base model.",
                "LoRA, merge LoRA, merge_and_unload, untrained, base model",
            ),
            Cause("ckpt-non-finite", "Every answer is one repeated token, or the logits are NaN.", "NaN"),
        ),
        commands=(DIFF, CHECK),
    ),
    Symptom(
        "poor-results",
        "Training looks good, but the results are bad or too good",
        examples=(
            "the model overfits",
            "the validation loss grows while the training loss falls",
            "the validation loss is high",
            "validation accuracy is low or bad",
            "the training loss is low and the results are poor",
            "it predicts the same class for every input",
            "accuracy is high in validation and bad in production",
        ),
        causes=(
            Cause("overfitting", "The validation loss turns up while the training loss still falls.", "grow, overfit"),
            Cause(
                "metric-unsuited",
                "Always answering with the most common class scores about as well.",
                "same class, imbalance, accuracy zero",
            ),
            Cause(
                "data-leakage",
                "Validation is nearly perfect early on, and new data does much worse.",
                "too good, 99%, leakage, production",
            ),
            Cause("eval-mode-missing", "Evaluating the same samples twice gives two results."),
            Cause(
                "guard-padding-in-loss",
                "The loss is very low, and falls further with more padding.",
                "pad, padding, loss low, loss tiny",
            ),
            Cause("inputs-unscaled", "Training and inference prepare their inputs in different ways."),
        ),
    ),
    Symptom(
        "results-differ",
        "Results differ between runs, ranks or numbers of GPUs",
        examples=(
            "results differ on every run with the same seed",
            "results are not reproducible or deterministic",
            "the loss differs between a single GPU and multiple GPUs",
            "accuracy is worse or lower with multiple GPUs",
            "the ranks have different weights and are not synchronized",
            "predictions change each time",
            "I cannot reproduce a run with a fixed seed",
        ),
        causes=(
            Cause("nondeterministic-kernels", "Two runs with one seed start the same, and drift apart slowly.", "seed"),
            Cause("rank-count-changes-result", "Runs on the same number of GPUs agree.", "multigpu, number of GPUs"),
            Cause(
                "eval-mode-missing",
                "One model gives two answers to one input, without sampling.",
                "evaluation, generate",
            ),
            Cause(
                "replicas-diverged",
                "The ranks of one DDP run have different weights.",
                "weights ranks, weights multigpu, sync, synchronized",
            ),
            Cause(
                "cudnn-benchmark", "The model is convolutional, and `cudnn.benchmark` is on.", "convolution, benchmark"
            ),
        ),
        commands=("shardmend diff RUN OTHER_RUN",),
    ),
)
