"""Finds host names, IP addresses, e-mail addresses and user names in a text."""

import ipaddress
import re
from collections.abc import Iterator

Span = tuple[int, int]
"""The start and the end of a match."""

_LABEL = r"[A-Za-z0-9][\w-]{0,62}"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,8}}"
_ASSIGNS = r"\\?['\"]?\]?[ \t]{0,20}[:=][ \t]{0,20}\\?['\"]?"
"""What separates a key from its value in a shell, JSON, YAML or Python."""

_LOGIN = re.compile(rf"(?<![\w.+%/:@-])(?P<name>[A-Za-z_][\w.-]{{0,31}})@(?P<host>{_HOST})")
_REMOTE_COMMAND = re.compile(r"\b(?:ssh|scp|rsync|sftp) [^\n]*$")
_PUBLIC_HOST = re.compile(
    r"(?i)(?:.*\.)?(?:github\.com|githubusercontent\.com|pytorch\.org|huggingface\.co|hf\.co|deepspeed\.ai|nvidia\.com"
    r"|python\.org|pypi\.org|readthedocs\.io|wandb\.ai|lightning\.ai|arxiv\.org|apache\.org|slack\.com|numpy\.org"
    r"|pydantic\.dev)"
)
_GENERIC_NAME = re.compile(
    r"(?i)localhost|none|null|true|false|auto|default|unknown|the|all|main|master|worker|node|cpu|(?:gpu|cuda|rank)\d?"
    r"|root|users?|ubuntu|admin|runner|jovyan|ec2-user|ray|pdsh|app|python|(?:py)?torch|deepspeed|huggingface"
    r"|shared|public|local|data|datasets|models?|(?:checkpoints?|ckpts?|runs?|jobs?)(?:[-_]?\d+)?|outputs?|logs"
    r"|train(?:ing)?|work|cache|tmp|venv|lib|bin|envs?|(?:mini|ana)?conda3?"
)
"""Words that stand where a name would but identify nobody. Replacing them would ruin a traceback."""

_HOST_RANGE = r"[A-Za-z0-9](?:[\w.-]|\[[\d,-]{1,200}\]){0,200}(?<!\.)"
"""A host, or SLURM's `gpu[01-04]`."""
_HOST_LIST = rf"{_HOST_RANGE}(?:,{_HOST_RANGE}){{0,2000}}"
_HAS_NUMBER = r"(?=[a-z][a-z-]{0,62}[\d\[])"
_DOMAIN = r"(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}"
_AMBIGUOUS_SUFFIX = (
    r"(?:internal|local|localdomain|lan|cluster|corp|cloud|net|io|ai|eu|us|uk|de|fr|ch|nl|se|no|fi|dk|it|es|at|be|cz|ru"
    r"|cn|hk|tw|jp|kr|sg|il|ca|au|br)(?![\w(-]|\.\w)"
)
"""Top-level domains that could also be the end of a dotted name in Python."""

_HOST_CONTEXTS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"(?i)(?<![a-z])(?:host(?:name)?s?|(?:master|node|local)[_-](?:addr(?:ess)?|name|list)|node(?:name|list)"
        rf"|rdzv[_-]endpoint|main[_-]process[_-]ip|SLURM\w{{0,20}}_(?:HOST|CLUSTER_NAME)){_ASSIGNS}"
        rf"(?=[a-z]{{1,62}}[\d.-]\w|[a-z]{{1,62}}(?:\d|(?![\w=]| [a-z]+\b(?!=))))({_HOST_LIST})",
        rf"--(?:master[_-]addr|rdzv[_-]endpoint|main_process_ip|nodelist|exclude|include|host)"
        rf"(?:'?, '|[ =]['\"]?)({_HOST_LIST})",
        rf"(?i)\b(?:nodes?|host|machine|server|peer|running on):? ['\"]?{_HAS_NUMBER}(?!\w{{1,62}}=)"
        rf"({_HOST_RANGE}(?=_\d{{1,8}}_\d{{1,3}}')|{_HOST_LIST})",
        rf"(?<![\w.-])({_HOST}):\d{{1,8}}:\d{{1,8}} \[\d{{1,3}}\]",
        rf"(?m)^\[(?!rank|\w{{1,62}}\.(?:py|c|cc|cpp|cu|h|hpp):)({_HOST}):\d{{3,8}}(?::\d{{1,8}}){{0,2}}\] ",
        rf"srun: error: ({_HOST_LIST}): tasks? ",
        rf"\b(?:JOB|STEP) [\d.]{{1,20}} ON ({_HOST})",
        rf"(?m)^({_HOST}) {{1,20}}slots=",
        rf"(?:\b(?:on|to) host|resolve hostname|#SBATCH -[wx]|Running on (?:host|node):?|following workers:"
        rf"|pdsh [^\n]{{0,40}}?-w) (?!memory|side|with|and|is|for)({_HOST_LIST})",
        r"WORLD INFO DICT: (\{[^\n]{1,4000})",
        r"--world_info=([\w=-]{8,})",
        rf"(?:connect to|addresses of) [(\[]({_HOST})[,\]]",
        rf"\btfevents\.\d{{1,12}}\.({_HOST}?)\.\d{{1,8}}\.\d",
        rf"\b[A-Z][a-z]{{2}}\d\d_\d\d-\d\d-\d\d_({_HOST})",
        rf"\b[a-z][a-z0-9+]{{1,12}}://(?:[^\s/'\"]{{1,500}}@)?({_HOST})",
        r"(?<![\w.-])((?:gpu|[ahv]100)-?(?:[a-z]{1,3}\d{0,4}-)?\d{2,6})(?![\w-])",
        r"(?<![\w-])(ip(?:-\d{1,3}){4})\b",
        r"(?<![\w.-])((?:[a-z]{1,20}\d{0,3}-){0,3}(?:node|nid|dgx|compute-|login)(?:-?[a-z]{0,3}\d{1,6}){1,4})(?![\w-])",
        rf"(?<![\w.-])((?:{_LABEL}\.){{1,8}}(?:com|org|edu|gov|(?:ac|co|edu)\.[a-z]{{2}}))(?![\w(-]|\.\w)",
        rf"(?<![\w.-])((?=[\w.]{{0,60}}[\d-]){_DOMAIN}{_AMBIGUOUS_SUFFIX})",
        rf"(?:\b(?:on|to|at|host|node|reach) |(?<![\w.-])(?=[a-z.]{{4,200}}:\d{{2,5}}\b))"
        rf"({_DOMAIN}{_AMBIGUOUS_SUFFIX})",
    )
)
_LIST_MEMBER = re.compile(r"\w(?:[\w.=-]|\[[\d,-]{1,200}\])*")

_IPV4 = re.compile(r"(?<![^\W_]|\.)(?:\d{1,3}\.){3}\d{1,3}(?![^\W_]|\+|\.(?!log|out|err)\w|-(?:py|cp|linux|many))")
_IPV6 = re.compile(r"(?<![\w:.])(?:[23fF][0-9a-fA-F]{3}|64:ff9b|::ffff):[0-9a-fA-F:]{2,40}(?![\w]|\.\d)")
_GAP = r"[\s'\":=|(/-]{1,40})$"
_VERSION_KEYWORD = re.compile(rf"(?i)(?:[=><~]=$|(?:version|release|(?:curand|cufft|tensorrt)[\w-]{{0,30}}){_GAP}")
_PACKAGE_NAME = re.compile(
    r"(?i)(?:(?<![a-z])(?:cu(?:dnn|da|blas|solver|sparse|pti|tlass|1\d)|[nr]ccl|nvcc|nvrtc|driver|rocm|firmware|ofed"
    r"|toolkit|nvidia|opencv|types|libcu|(?:py)?torch|deepspeed|transformers|accelerate|flash|bitsandbytes|triton"
    rf"|xformers|vllm|python|gcc)[\w-]{{0,30}}{_GAP}"
)
_PORT = re.compile(r"\]?:\d{2,5}\b|<\d")

_USER = r"\w[\w.-]{0,62}\w|\w"
_EMAIL = re.compile(rf"(?<![\w.+%-])[\w.+%-]{{1,64}}(?:@|%40)(?:{_LABEL}\.){{1,8}}[A-Za-z]{{2,24}}(?![\w-])")
_URL_START = re.compile(r"://[^\s/'\"]*$")
_HOME_FOLDER = re.compile(
    r"(?:/|\\{1,4})(?:home\d{0,2}|homes|Users|users?|u|people)(?:/|\\{1,4})"
    # Large sites sort their homes by group, by domain, by number or by first letter.
    rf"(?:(?:users\d?|user(?:ex|in)ternal|staff|students?|{_HOST}\.(?:com|org|edu|local))/|[A-Z]{{2,15}}\\)?"
    r"(?:(?:\w{2,20}/)?(?P<initial>[a-z])/(?=(?P=initial))|\w{1,2}/|\d{1,6}/)?"
    rf"(?P<name>\w{{1,30}} \w{{1,30}}(?=[\\/]{{1,4}}\w)|{_USER})"
)
_SCRATCH_FOLDER = re.compile(
    r"(?:/(?:scratch\d?|fsx|lustre|gpfs|nfs|netscratch)|(?<![\w.-])/(?:mnt|(?:mnt/)?(?:work|data|raid|storage)\d?))"
    rf"/(?=(?!scratch|home|users?/|projects?/|nfs/|raid|storage|data\d)({_USER})/)"
)
_USER_CONTEXT = re.compile(
    r"(?:(?<![\w-])(?:USER|LOGNAME|USERNAME|\w{1,20}_(?:USER|USERNAME|ENTITY)|user_?name|(?:wandb_)?entity"
    rf"|(?<=['\"])user(?=['\"]:)){_ASSIGNS}|--(?:mail-user|user(?:name)?|wandb[_-]entity)[ =]"
    r"|/wandb\.ai/(?=[\w-]{1,63}/)"
    rf"|logged in as:? |torchinductor_|pytest-of-|(?<![\w~])~(?=[a-z]\w{{1,31}}/))(?P<name>{_USER})"
)


def is_identifying(word: str) -> bool:
    """Return whether a word that stands where a user or host name would may identify someone."""
    has_letters = bool(re.search("[A-Za-z\x80-\U0010ffff]", word))
    return has_letters and not _GENERIC_NAME.fullmatch(word) and not is_public_host(word)


def is_public_host(host: str) -> bool:
    """Return whether a host is one of the well-known sites that error messages link to."""
    return bool(_PUBLIC_HOST.fullmatch(host))


def _find_logins(text: str) -> Iterator[re.Match[str]]:
    """Find each `name@host`, but not `x@w`, which multiplies matrices, or `recall@10`, which is a metric."""
    for match in _LOGIN.finditer(text):
        has_path = text.startswith((":~", ":/"), match.end())
        in_context = has_path or _REMOTE_COMMAND.search(text, max(0, match.start() - 80), match.start())
        if match["name"] != "git" and len(match["host"]) > 2 and (in_context or re.search(r"[\d-]", match["host"])):
            yield match


def find_hosts(text: str) -> Iterator[Span]:
    """Find host names, including each member of a list of hosts."""
    yield from (match.span("host") for match in _find_logins(text) if is_identifying(match["host"]))
    for pattern in _HOST_CONTEXTS:
        for match in pattern.finditer(text):
            yield from (host.span() for host in _LIST_MEMBER.finditer(text, *match.span(1)) if is_identifying(host[0]))


def find_ip_addresses(text: str) -> Iterator[Span]:
    """Find IP addresses, except loopback and the unspecified one: those identify nobody and are often the fault."""
    yield from (match.span() for match in _IPV4.finditer(text) if _is_address(match[0]) and not _is_version(match))
    for match in _IPV6.finditer(text):
        forms = (match[0], match[0].removesuffix(":"), match[0].rpartition(":")[0])  # a colon or a port may follow
        if address := next(filter(_is_address, forms), None):
            yield match.start(), match.start() + len(address)


def _is_version(match: re.Match[str]) -> bool:
    """Return whether the words before `12.4.1.0` make it a version. A private address needs stronger evidence."""
    if match[0].startswith("0."):
        return True
    before = match.string[max(0, match.start() - 90) : match.start()]
    if _PORT.match(match.string, match.end()) or re.search(r"(?i)addr|host|(?<![a-z])ip\W", before[-12:]):
        return False
    is_private = ipaddress.ip_address(match[0]).is_private
    return bool(_VERSION_KEYWORD.search(before) or (not is_private and _PACKAGE_NAME.search(before)))


def _is_address(word: str) -> bool:
    try:
        address = ipaddress.ip_address(word)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified)


def find_emails(text: str) -> Iterator[Span]:
    """Find e-mail addresses. The credentials before a URL's host look like one, but count as a secret."""
    for match in _EMAIL.finditer(text):
        if not (match[0].startswith("git@") or _URL_START.search(text, max(0, match.start() - 200), match.start())):
            yield match.span()


def find_users(text: str) -> Iterator[Span]:
    """Find user names in home folders, variables, flags and shell prompts."""
    for match in [*_HOME_FOLDER.finditer(text), *_USER_CONTEXT.finditer(text), *_find_logins(text)]:
        if is_identifying(match["name"]):
            yield match.span("name")


def find_scratch_folders(text: str) -> Iterator[Span]:
    """Find the first folder under `/scratch` and its like. It names a user, or a project with an ordinary word."""
    return (match.span(1) for match in _SCRATCH_FOLDER.finditer(text) if is_identifying(match[1]))
