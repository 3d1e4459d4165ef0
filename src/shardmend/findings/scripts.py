"""What `lint` finds in training scripts, notebooks, launch lines and sbatch files."""

from shardmend.findings.catalogue import rule

COLLECTIVE_ON_ONE_RANK = rule(
    "script-collective-on-one-rank",
    "warning",
    "A call that all ranks must make together is made by the main rank alone. The job hangs until its time-out.",
    "Make the call on every rank, and keep only the printing or the writing under the rank test.",
)
SAVE_ON_ONE_RANK = rule(
    "script-save-on-one-rank",
    "warning",
    "A sharded model is saved or gathered by the main rank alone. The job hangs, or the other ranks' shards are "
    "never written.",
    "Make the call on every rank.",
)
LOSS_KEEPS_GRAPH = rule(
    "script-loss-keeps-graph",
    "warning",
    "Adding the loss tensor to a running total keeps every step's autograd graph alive, so memory grows all run.",
    "Add loss.detach() or loss.item().",
)
LOG_OF_SOFTMAX = rule(
    "script-log-of-softmax",
    "warning",
    "A softmax rounds small probabilities to 0. Their logarithm is -inf, and the gradient NaN.",
    "Use log_softmax.",
)
MISMATCH_IGNORED = rule(
    "script-mismatch-ignored",
    "warning",
    "`ignore_mismatched_sizes=True` on a run's own checkpoint hides a damaged save: each tensor of the wrong shape "
    "is replaced by random numbers.",
    "Remove the option. If the load then fails, run `shardmend check` on the checkpoint.",
)
LOAD_WITHOUT_MAP_LOCATION = rule(
    "script-load-without-map-location",
    "warning",
    "`torch.load` puts tensors on the GPU that saved them. When every rank does that, GPU 0 holds a copy for each.",
    'Add map_location="cpu".',
)

GPU_COUNT = rule(
    "launch-gpu-count",
    "error",
    "A node is to start more processes than it has GPUs: `invalid device ordinal`, or `Duplicate GPU detected`.",
    "Start one process for each GPU.",
)
IDLE_GPUS = rule(
    "launch-idle-gpus",
    "note",
    "The job is given more GPUs than it starts processes.",
    "Start one process for each GPU.",
)
NODE_COUNT = rule(
    "launch-node-count",
    "error",
    "The launcher expects another number of nodes than it is started on. It waits for nodes that never come, or each "
    "node trains a model of its own.",
    "Start it with srun, once on each node, and give it $SLURM_NNODES as the number of nodes.",
)
TASK_COUNT = rule(
    "launch-task-count",
    "error",
    "`srun` starts several launchers on a node, and each starts a process for every GPU.",
    "Set --ntasks-per-node=1: the launcher starts the other processes.",
)
FLAG_CONFLICT = rule(
    "launch-flag-conflict",
    "error",
    "A flag contradicts the DeepSpeed config, and the Trainer refuses to start.",
    'Write "auto" for that setting in the config.',
)
FLAG_IGNORED = rule(
    "launch-flag-ignored",
    "warning",
    "A flag or a variable of a launch line does not reach the program it is meant for.",
)
LINE_ENDS = rule(
    "launch-line-ends",
    "error",
    "A shell script has Windows line ends, a byte order mark or UTF-16 text. `sbatch` refuses it, and in a shell a "
    "backslash no longer continues a line.",
    "Save it as UTF-8 with Unix line ends, for instance with dos2unix.",
)
