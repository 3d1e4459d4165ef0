"""The SLURM recipes, under mocks for the scheduler and the training."""

import shutil
import subprocess
from pathlib import Path

import pytest
from manual import ROOT, blocks, install

SLURM = {
    "sbatch": """
        for attempt in 0 1 2 3 4; do
            rm -f requeued
            ATTEMPT=$attempt bash -c 'export BATCH_PID=$$; exec bash "$@"' - "$@"
            status=$?
            test -e requeued || exit $status
        done
        exit 99""",
    "srun": 'while [[ $1 == -* ]]; do shift; done; exec "$@"',
    "scontrol": "case $* in 'requeue 7') touch requeued;; 'show hostnames n[1-2]') printf 'n1\\nn2\\n';; esac",
}
TRAINING = """
    save() { mkdir -p "my run"; cp -R "$EXAMPLE/checkpoint-$1" "my run"; }
    cut() { : > "my run/checkpoint-$1/global_step$1/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"; }
    time_limit() { sleep 0.1; kill -USR1 "$BATCH_PID"; exec sleep 60; }
    if [[ ${@: -2:1} == --resume_from_checkpoint ]]; then echo "${@: -1}"; else echo scratch; fi
    source "attempt-$ATTEMPT"
"""


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, **SLURM, torchrun=TRAINING, deepspeed='echo "$@"')
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_NODEID": "1"}
    for name, value in (job | {"EXAMPLE": str(ROOT / "examples/zero2-run")}).items():
        monkeypatch.setenv(name, value)
    shutil.copy(ROOT / "examples/requeue.sbatch", ".")


def submit(*attempts):
    for number, script in enumerate(attempts):
        Path(f"attempt-{number}").write_text(script)
    return subprocess.run(["sbatch", "requeue.sbatch", "my run"], capture_output=True, text=True, timeout=50)


def test_lint_passes_the_script(cli):
    assert cli("lint", "requeue.sbatch", "--json").json["findings"] == []


def test_a_job_outlives_a_time_limit_during_a_save_and_then_a_crash():
    done = submit("save 4; save 8; cut 8; time_limit", "save 8; exit 1", "exit 0")
    assert (done.returncode, done.stdout) == (0, "scratch\nmy run/checkpoint-4\nmy run/checkpoint-8\n")


def test_a_job_that_diverged_resumes_before_that_and_is_requeued_once():
    diverge = "save 8; n=0; for x in 3 2.7 2.5 2.4 2.3 6 14 90 nan; do echo step $((++n)) loss $x; done > 'my run/log'"
    done = submit(f"save 4; {diverge}; exit 1", f"{diverge}; exit 1", "exit 0")
    assert done.returncode == 1
    assert done.stdout == "scratch\nmy run/checkpoint-4\n"
    assert Path("my run/_rolled_back/1/checkpoint-8").is_dir()


def test_a_lasting_fault_is_not_requeued():
    done = submit("exit 1", "exit 0")
    assert (done.returncode, done.stdout, "shardmend logs slurm-7.out" in done.stderr) == (1, "scratch\n", True)


def test_a_run_with_only_bad_checkpoints_never_starts_from_scratch():
    Path("my run/checkpoint-4").mkdir(parents=True)
    done = submit("exit 0")
    assert (done.returncode, done.stdout) == (1, "")


def test_the_hostfile():
    done = subprocess.run(["bash", "-c", blocks("docs/training.md", "bash")[0]], capture_output=True, text=True)
    assert done.stdout == "--hostfile hostfile-7 --no_ssh --node_rank 1 --master_addr n1 train.py\n"
    assert Path("hostfile-7").read_text() == "n1 slots=8\nn2 slots=8\n"
