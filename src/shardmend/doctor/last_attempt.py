"""Which of the logs under a run are those of its last attempt.

People keep the logs of every try side by side, and reading them as one would blame an error that is long mended.
"""

import os
import re
from collections import defaultdict

from shardmend.checkpoints.loading.locate import series_of
from shardmend.logs.parse.sources import natural_sort_key

_TOGETHER_SECONDS = 90
"""Launchers give their ranks 30 seconds to end, and schedulers as much again."""
_WATCHDOG_SECONDS = 45 * 60
"""The other nodes of a job may wait this long for one that has died."""

_OF_ONE_PROCESS = re.compile(
    r"(?i)(?:rank|node|nid|worker|gpu|task|host|proc(?:ess)?)[-_.]?\d+|(?<=/)\d{1,3}(?=[/.])"
    r"|(?:std)?(?:out|err)(?:put|or)?\b|\.(?:log|txt|json|gz|bz2|xz)\b|\.[oe](?=\d)"
)
_COUNTS_ATTEMPTS = re.compile(
    r"(?i)(?:attempt|try|run|restart|resume|job|version|exp)[-_.]?\d+|\d{2,4}-\d\d-\d\d[\d_T:/.-]*|\d{5,}[\d_T-]*"
)
_SET_ASIDE = re.compile(r"(?i)(?:^|[/._-])(?:old|bak|backup|prev|previous|archived?)(?:$|[/._-])")


def modified(path: str) -> float | None:
    try:
        return os.path.getmtime(path)
    except (OSError, ValueError):
        return None


def with_companions(named: list[str], logs: list[str]) -> list[str]:
    """The last attempt's logs. If others were named, those alone."""
    found = _of_last_attempt(logs) if logs else []
    is_same = not named or not set(map(os.path.realpath, named)).isdisjoint(map(os.path.realpath, found))
    return list(dict.fromkeys([*named, *(found if is_same else [])]))


def of_other_kinds(logs: list[str], chosen: list[str]) -> list[str]:
    kinds = {series_of(path) for path in chosen}
    return [path for path in logs if series_of(path) not in kinds and not _SET_ASIDE.search(os.path.basename(path))]


def ended_near(logs: list[str], chosen: list[str]) -> list[str]:
    end = max((modified(path) or 0 for path in chosen), default=0)
    return [path for path in logs if abs((modified(path) or 0) - end) < _WATCHDOG_SECONDS]


def _of_last_attempt(logs: list[str]) -> list[str]:
    """Those that ended with the newest, unless their names number them as earlier tries."""
    logs = list({os.path.realpath(path): path for path in reversed(logs)}.values())[::-1]
    top = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in logs])
    below = {path: "/" + os.path.relpath(path, top) for path in logs}
    families: dict[str, list[str]] = defaultdict(list)
    for path in [path for path in logs if not _SET_ASIDE.search(below[path])] or logs:
        families[_OF_ONE_PROCESS.sub("", below[path])].append(path)
    ends = {family: max(modified(path) or 0 for path in paths) for family, paths in families.items()}
    since = max(ends.values()) - _TOGETHER_SECONDS
    # Copying a folder gives every file the same time, and then only the names are left to go by.
    tries = {
        _COUNTS_ATTEMPTS.sub("#", name): name for name in sorted(ends, key=natural_sort_key) if ends[name] >= since
    }
    return [path for family in tries.values() for path in families[family]]
