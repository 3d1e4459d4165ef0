import csv
import io
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

from shardmend.explain import topics
from shardmend.explain.answer import explain
from shardmend.explain.matching import patterns
from shardmend.explain.symptoms.table import AREAS, SYMPTOMS
from shardmend.findings import advice_only
from shardmend.findings.catalogue import all_rules
from shardmend.findings.finding import Rule

HERE = Path(__file__).parent


def causes(text):
    return [cause.rule.id for cause in explain(text).causes]


def test_the_tables_agree():
    groups = [topics.ERRORS, topics.FAULTS, topics.MOMENTS, topics.CIRCUMSTANCES]
    listed = [cause for symptom in SYMPTOMS.values() for cause in symptom.causes]
    conditions = [*(symptom.when for symptom in SYMPTOMS.values()), *(cause.cue for cause in listed)]
    used = {topic for when in conditions for pattern in patterns(when) for topic in pattern}
    assert sorted(used) == sorted(topic for group in groups for topic in group)
    offered = {cause.id for cause in listed}
    assert {rule.id for rule in vars(advice_only).values() if isinstance(rule, Rule)} <= offered <= all_rules().keys()
    assert len(SYMPTOMS.keys() - all_rules().keys()) == sum(map(len, AREAS.values()))


def test_every_id_is_explained_on_one_screen(cli):
    for name, rule in all_rules().items():
        answer = cli("explain", name)
        assert (answer.code, "".join(rule.explanation.split()) in "".join(answer.out.split())) == (0, True)
    for name in SYMPTOMS:
        lines = cli("explain", name).out.splitlines()
        assert (lines[0].startswith(name), len(lines) <= 24) == (True, True), name


@pytest.mark.parametrize("typed", ["[ckpt-truncated]", "CKPT_TRUNCATED", " `ckpt-truncated`\n"])
def test_an_id_as_it_is_pasted(typed):
    assert causes(typed) == ["ckpt-truncated"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("oom-leek", "oom-leak"), ("ckpt-truncted", "ckpt-truncated"), ("libaio", "libaio-missing")]
)
def test_a_typo_gets_near_matches_and_no_explanation(typed, meant, cli):
    answer = cli("explain", typed, "--json")
    assert (answer.code, answer.json["near"][0], answer.json["causes"]) == (2, meant, [])


def test_the_labelled_phrasings():
    with (HERE / "phrasings.tsv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    firsts = {row["words"]: (next(iter(causes(row["words"])), ""), row["right_causes"]) for row in rows}
    assert len(firsts) > 100
    assert [words for words, (first, right) in firsts.items() if first not in right.split(" ")] == []


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("OOM at step 1", "oom-model-states"),
        ("OOM at step 200", "oom-leak"),
        ("CUDA out of memory during evaluation", "oom-eval-accumulation"),
        ("CUDA error: out of memory", "oom-activations"),
        ("out of memroy when resumming", "oom-checkpoint-load"),
        ("no OOM, the loss is flat", "loss-not-decreasing"),
        (
            'Traceback (most recent call last):\n  File "a.py", line 1, in f\nRuntimeError: CUDA error: x',
            "kernel-fault",
        ),
        ("my training\nhangs\nat the\nvery\nstart\nof the job", "rendezvous-unreachable"),
        ("Got Long", "nonfinite-grad-norm"),
        ("warmup longer than the run", "warmup-exceeds-total"),
        ("[rank3]: RuntimeError: CUDA error: invalid device ordinal", "gpu-count-mismatch"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "kernel-fault"),
        ("[ERROR] [launch.py:325:sigkill_handler] ['python', 't.py'] exits with return code = -9", "host-oom-kill"),
        ("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", "echo-of-another-error"),
        ("KeyError: 'loss'", None),
        ("AssertionError", None),
        ("ValueError: could not convert string to float: 'nan'", None),
        ("", None),
    ],
)
def test_the_first_cause(text, first):
    assert next(iter(causes(text)), None) == first


def test_an_error_that_needs_its_traceback_is_only_perhaps(cli):
    text = cli("explain", "TypeError: '>' not supported between instances of 'str' and 'int'").out
    assert (text.splitlines()[0], "traceback passes through deepspeed" in text) == ("perhaps: auto-unresolved", True)


def test_an_open_error_lists_its_rivals_with_what_tells_them_apart(cli):
    answer = cli("explain", "--json", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB").json
    ids = [cause["id"] for cause in answer["causes"]]
    assert (answer["match"], sorted(ids)) == ("error", sorted(cause.id for cause in SYMPTOMS["out-of-memory"].causes))
    assert all(cause["tell"] for cause in answer["causes"])
    assert [finding["id"] for finding in answer["findings"]] == ids


@pytest.mark.parametrize(
    "log", ["auto-unresolved.deepspeed", "ragged-batch.trainer", "optimizer-missing.deepspeed-stage3"]
)
def test_a_long_paste_on_stdin_is_judged_as_logs_would(log, cli, monkeypatch):
    data = b"loading the data\n" * 3000 + (HERE.parent / f"logs/captured/{log}.log").read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert cli("explain", "-", "--json").json["causes"][0]["id"] == log.partition(".")[0]


def test_a_negative_number_is_no_option(cli):
    assert cli("explain", "exit", "code", "-9").out.startswith("killed: ")


def test_words_that_come_close_get_symptoms_and_no_cause():
    answer = explain("my checkpoint is funny")
    assert (answer.causes, [symptom.id for symptom in answer.related]) == ((), ["load-fails"])


@pytest.mark.parametrize("text", ["\x1b]0;x\x07 what\udcff", "ModuleNotFoundError: No module named 'a\u202e\x9b2J'"])
def test_the_users_text_cannot_write_to_the_terminal(text, cli):
    answer = cli("explain", text)
    assert (answer.out + answer.err).replace("\n", "").isprintable()


WORDS = [
    "Error:",
    "Traceback (most recent call last):",
    "\n",
    "failed",
    "exitcode: -9",
    "{'loss': nan}",
    '{"a": 1}',
    "\0",
]


def test_scraps_of_logs_get_an_answer():
    for words in itertools.product(WORDS, repeat=2):
        answer = explain(" ".join(words))
        assert bool(answer.causes) == (answer.match != "none")


def test_a_healthy_log_gets_no_cause_and_a_huge_one_is_refused(cli, monkeypatch):
    assert causes((HERE.parent / "logs/captured/none.ddp-restart.log").read_text()) == []
    assert causes((HERE.parent / "logs/captured/unknown.ddp-bug.log").read_text()) == []
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"oom " * 300_000)))
    answer = cli("explain", "-")
    assert (answer.code, "shardmend logs -" in answer.err) == (2, True)


def test_the_commands_that_read_no_tensors_load_no_numpy():
    calls = [["explain", "oom"], ["lint", "absent"], ["plan", "absent", "--gpus=1", "--seq-len=1"], ["logs", "absent"]]
    program = f"import sys; from shardmend.cli.main import run; print(*map(run, {calls}), 'numpy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 2 2 2 False"
