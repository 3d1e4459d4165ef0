"""The way into this package."""

from collections.abc import Sequence

from shardmend.checkpoints.transfer.executor import Progress
from shardmend.doctor import causes, damage, exports, fallback, fitting, next_steps, ranks
from shardmend.doctor.evidence import gather
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings.acceptance import Accept, parse_accept


def diagnose_run(
    paths: Sequence[str], *, quick: bool = False, accept: Accept = (), progress: Progress | None = None
) -> RunDiagnosis:
    """Folders, logs, configs, checkpoints and exports, all of one run. Raises `ShardmendError` if there are none."""
    evidence = gather(paths)
    story = RunDiagnosis(evidence, quick, list(evidence.notes), accept=parse_accept(accept))
    open_ = fallback.opener(story, progress)
    causes.add_failure(story)
    fallback.choose(story, open_)
    exports.compare(story, open_, progress)
    fitting.add_settings_that_fit(story)
    ranks.add_resharding(story)
    damage.tell_undamaged(story)
    causes.add_configs(story)
    next_steps.add_next_steps(story)
    if not (evidence.saves.checkpoints or evidence.saves.exports):
        named = evidence.named_in_log
        story.skip(f"No checkpoint was found. {f'The log names {named}: add its path here.' if named else ''}".strip())
    elif quick:
        story.skip("Tensor data, since --quick was given: no checksum or value was tested.")
    return story
