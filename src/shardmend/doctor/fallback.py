"""Which checkpoint is safe.

Checkpoints are tried from the newest back. Tensor data is read only of those whose metadata leaves them in the race.
"""

import os
from collections.abc import Callable

from shardmend.api.check import check
from shardmend.checkpoints.loading.locate import NoCheckpointError, step_order
from shardmend.checkpoints.metadata import Layout
from shardmend.checkpoints.recovery.verdict import CheckReport
from shardmend.checkpoints.transfer.executor import Progress
from shardmend.doctor.causes import step_at
from shardmend.doctor.damage import FAILS_A_LOAD, tell_damage
from shardmend.doctor.story import RunDiagnosis
from shardmend.findings import catalogue, runs
from shardmend.findings.causes import resuming
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_count, format_names
from shardmend.logs import curves

Opener = Callable[[str, bool], CheckReport | None]
"""Checks a path, reading its data or not. None if it cannot be read."""


def opener(story: RunDiagnosis, progress: Progress | None) -> Opener:
    done: dict[tuple[str, bool], CheckReport | None] = {}

    def open_(path: str, read: bool) -> CheckReport | None:
        key = path, read and not story.quick
        if key not in done:
            done[key] = report = done.get((path, True)) or _checked(story, path, progress, read=key[1])
            story.reports |= {path: report} if report else {}
        return done[key]

    return open_


def _checked(story: RunDiagnosis, path: str, progress: Progress | None, *, read: bool) -> CheckReport | None:
    try:
        return check(path, quick=not read, accept=story.accept, progress=progress)
    except NoCheckpointError:
        finding = catalogue.UNFINISHED("The save left no file of weights.", path)
        return CheckReport(path, Layout("no weights"), None, None, "lost", False, (), False, {}, False, (finding,))
    except ShardmendError as error:
        story.findings.append(runs.UNCHECKED(str(error), fix=error.fix, severity="warning"))
        return None


def step_of(report: CheckReport) -> int | None:
    return report.step if report.step is not None else (step_order(os.path.basename(report.path)) or (0, 0))[1] or None


def choose(story: RunDiagnosis, open_: Opener) -> None:
    saves = story.evidence.saves
    damaged = _walk_back(story, open_)
    _tell_late(story, [story.reports[path] for path in story.late])
    for report in damaged:
        # Files that every checkpoint lacks are on other nodes, whatever ended the run.
        tell_damage(story, report, is_last_save=len(damaged) == 1 or (report is damaged[0] and bool(story.safe)))
    if damaged and damaged[0].status == "lost":
        is_asked_about = saves.is_one_named and not story.evidence.log
        story.is_lost = is_asked_about or (not story.safe and all(one.status == "lost" for one in damaged))
    story.findings += [found for found in story.safe.findings if found.severity == "warning"] if story.safe else []
    if older := [path for path in saves.checkpoints if path not in story.reports and story.safe]:
        story.skip(
            f"{format_count(len(older), 'other checkpoint')}: {format_names([*map(os.path.basename, older)], 2)}."
        )


def _walk_back(story: RunDiagnosis, open_: Opener) -> list[CheckReport]:
    """Settle on the safe checkpoint, a resumable one first. Returns the damaged ones on the way to it."""
    saves = story.evidence.saves
    damaged: list[CheckReport] = []
    for path in [*_in_turn(story), *saves.older]:
        report = open_(path, False)
        if report and _is_late(story, report):
            story.late.append(path)
            continue
        if story.safe and not (report and report.resumable):
            continue
        # What can be repaired is known only once the data is read, and is asked only of the first that is damaged.
        if report and (report.resumable or report.status == "healthy" or not damaged):
            report = open_(path, True)
        if report is None:
            story.is_unchecked |= not story.safe
            continue
        damaged += [report] * (report.status != "healthy" and not story.safe)
        if report.resumable or (report.status == "healthy" and not story.safe):
            story.safe = report
        if report.resumable or (story.safe and saves.is_one_named):
            break
    return damaged


def _in_turn(story: RunDiagnosis) -> list[str]:
    """If the run failed to load one of its checkpoints, the story is about that one."""
    paths, named = story.evidence.saves.checkpoints, os.path.basename(story.evidence.named_in_log or "")
    if not (story.cause and story.cause.id in FAILS_A_LOAD):
        return paths
    return sorted(paths, key=lambda path: os.path.basename(path) != named)


def _is_late(story: RunDiagnosis, report: CheckReport) -> bool:
    """The fault began somewhere after the last step that was logged as good. Without steps, nothing is in time."""
    if story.bad_numbers is None:
        return False
    log, history = story.evidence.log, story.evidence.history
    step, bad, known = step_of(report), story.first_bad_step, curves.loss_curve(history.run) if history else []
    logged = [at for point in (curves.loss_curve(log.run) if log else ()) if (at := step_at(point, known))]
    if story.began_badly:
        # What the attempt started from is older than its fault, whatever the two count. NaN is for `check` to find.
        is_of_this_attempt = step is not None and bad is not None and bad <= step <= max(logged, default=0)
        return is_of_this_attempt and story.bad_numbers.rule is resuming.WEIGHTS_NOT_RESTORED
    if step is None or bad is None:
        return True
    return step > max((at for at in [*logged, *(point.step for point in known)] if at and at < bad), default=bad - 1)


def _tell_late(story: RunDiagnosis, late: list[CheckReport]) -> None:
    if not late:
        return
    names = format_names([late[0].path, *(os.path.basename(report.path) for report in late[1:])])
    if story.first_bad_step is None or None in map(step_of, late):
        message = f"Nothing says whether {names} came before the fault."
        fix = "Name the run's trainer_state.json, or compare the files' times with the log's."
    else:
        is_whole = {report.status == "healthy" for report in late}
        whole = "" if len(is_whole) > 1 else "complete, and still " if True in is_whole else "damaged, and anyway "
        message = f"{names}: {whole}the wrong choice, as the loss had gone wrong by step {story.first_bad_step}."
        fix = "Resume by name: `latest` and resume_from_checkpoint=True do not look at the loss."
    story.findings.append(runs.AFTER_FAULT(message, late[0].path, fix=fix))
