"""The types of the symptom tables, and the commands that they suggest."""

from typing import NamedTuple


class Cause(NamedTuple):
    """One possible cause of a symptom."""

    id: str
    """The id of its rule."""
    confirmation: str
    """What the user would see with this cause, and not with the symptom's other causes."""
    keywords: str = ""
    """Words or short phrases, separated by commas. The cause is listed first for a description that uses one."""


class Symptom(NamedTuple):
    """A fault as the user sees it. To make `explain` understand another description of it, add an example."""

    id: str
    title: str
    examples: tuple[str, ...]
    """Ways in which a user might describe it."""
    causes: tuple[Cause, ...]
    """The most likely cause comes first."""
    commands: tuple[str, ...] = ()
    """Commands that help to find the cause. Words in capitals are placeholders."""
    error_fragments: tuple[str, ...] = ()
    """Literal parts of error messages that indicate it. Case and punctuation are ignored."""

    def to_json(self) -> dict[str, str]:
        """Return the fields of the symptom in JSON output."""
        return {"id": self.id, "title": self.title}


LOGS = "shardmend logs LOG"
LINT = "shardmend lint CONFIG"
LINT_SCRIPT = "shardmend lint SCRIPT"
CHECK = "shardmend check CHECKPOINT"
DIFF = "shardmend diff CHECKPOINT EXPORT"
LATEST = "shardmend latest RUN"
PLAN = "shardmend plan MODEL --gpus N --seq-len S"
ENV = "shardmend env"
COLLECTIVE = "srun shardmend env --collective"
