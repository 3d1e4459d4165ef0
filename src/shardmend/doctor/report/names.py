"""What the names of people and of machines have in common."""

import re
from collections.abc import Iterator

LABEL = r"[A-Za-z0-9][\w-]{0,62}"
HOST = rf"{LABEL}(?:\.{LABEL}){{0,8}}"
IS = r"\\?['\"]?\]?[ \t]{0,20}[:=][ \t]{0,20}\\?['\"]?"
"""Between a key and its value, in a shell, JSON, YAML or Python."""

_LOGIN = re.compile(rf"(?<![\w.+%/:@-])(?P<name>[A-Za-z_][\w.-]{{0,31}})@(?P<host>{HOST})")
_LOGS_IN = re.compile(r"\b(?:ssh|scp|rsync|sftp) [^\n]*$")
_PUBLIC = re.compile(
    r"(?i)(?:.*\.)?(?:github\.com|githubusercontent\.com|pytorch\.org|huggingface\.co|hf\.co|deepspeed\.ai|nvidia\.com"
    r"|python\.org|pypi\.org|readthedocs\.io|wandb\.ai|lightning\.ai|arxiv\.org|apache\.org|slack\.com|numpy\.org"
    r"|pydantic\.dev)"
)
_NOBODY = re.compile(
    r"(?i)localhost|none|null|true|false|auto|default|unknown|the|all|main|master|worker|node|cpu|(?:gpu|cuda|rank)\d?"
    r"|root|users?|ubuntu|admin|runner|jovyan|ec2-user|ray|pdsh|app|python|(?:py)?torch|deepspeed|huggingface"
    r"|shared|public|local|data|datasets|models?|(?:checkpoints?|ckpts?|runs?|jobs?)(?:[-_]?\d+)?|outputs?|logs"
    r"|train(?:ing)?|work|cache|tmp|venv|lib|bin|envs?|(?:mini|ana)?conda3?"
)
"""Words that stand where a name would, say nothing of who or where, and would ruin a traceback if they went."""


def is_name(word: str) -> bool:
    is_number = not re.search("[A-Za-z\x80-\U0010ffff]", word)
    return not (is_number or _NOBODY.fullmatch(word) or is_public(word))


def is_public(host: str) -> bool:
    """Tell whether a host is one of the well-known sites that error messages link to."""
    return bool(_PUBLIC.fullmatch(host))


def logins_in(text: str) -> Iterator[re.Match[str]]:
    """Each `name@host`. But `x@w` multiplies matrices, and `recall@10` is a metric."""
    for match in _LOGIN.finditer(text):
        is_placed = text.startswith((":~", ":/"), match.end()) or _LOGS_IN.search(
            text, max(0, match.start() - 80), match.start()
        )
        if match["name"] != "git" and len(match["host"]) > 2 and (is_placed or re.search(r"[\d-]", match["host"])):
            yield match
