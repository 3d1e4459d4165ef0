#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
run=${1:?usage: sbatch requeue.sbatch RUN}

# Empty for a new run. If there are checkpoints and none is good, stop: never start again from scratch.
checkpoint=$(shardmend latest "$run" --allow-none) || exit
before=$(shardmend latest "$run" --allow-none --quick) || exit

# Move later checkpoints aside, such as those of a divergence, or save_total_limit would delete the good ones first.
if [ -n "$checkpoint" ]; then
    shardmend rollback "$run" --to "$checkpoint" --quick >&2 || exit
fi

master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 \
    --rdzv-backend=c10d --rdzv-endpoint="$master:29500" --rdzv-id="$SLURM_JOB_ID" \
    train.py --output_dir "$run" ${checkpoint:+--resume_from_checkpoint "$checkpoint"} &
step=$!

# The signal comes five minutes before the time limit, and interrupts `wait`.
trap 'kill "$step"' USR1
wait "$step" && exit
wait

# Go round again only if this attempt saved a new good checkpoint, so that a lasting fault cannot loop.
after=$(shardmend latest "$run" --allow-none --quick) || exit
if [ "$after" = "$before" ]; then
    echo "No new checkpoint, so not requeued. For the cause: shardmend logs slurm-$SLURM_JOB_ID.out" >&2
    exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
