"""Finds secrets in a text, by their own form or by the name that they are assigned to.

Every pattern begins with a literal or at the edge of a word, and every gap in one is bounded, so the time is linear.
"""

import re
from collections.abc import Iterator

from shardmend.doctor.report.identities import Span, is_public_host

_VENDOR_TOKEN = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=\\x..)|(?<=%..))"
    r"(?:hf_(?=[a-z]{0,40}[A-Z\d]|[a-z]{20})[A-Za-z0-9]{12,}|api_org_\w{20,}|gh[pousr]_\w{12,}|github_pat_\w{12,}"
    r"|gl(?:pat|rt|dt)-[\w-]{12,}|[sr]k[-_](?=[\w-]{0,40}[A-Z\d])[\w-]{20,}|(?:AKIA|ASIA|AROA)[A-Z0-9]{12,}"
    r"|AIza[\w-]{20,}|xox[a-z]-[\w-]{10,}|ya29\.[\w.-]{20,}|wandb_v1_\w{12,}|local-[0-9a-f]{40}|dapi[0-9a-f]{32}"
    r"|pypi-AgE[\w-]{20,}|npm_[A-Za-z0-9]{30,}|(?:nvapi|dckr_pat|gsk|tskey)[-_][\w-]{20,}"
    r"|(?<!world_info=)eyJ[\w=-]{16,}(?:\.[\w=-]+){0,4})"
)
_PRIVATE_KEY = re.compile(
    r"(?s)-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z0-9 ]{0,40}-----|\Z)"
)
_SECRET_CONTEXTS = tuple(
    re.compile(pattern)
    for pattern in (
        r"://([^\s/'\"<>]{1,500}|[\w.-]{1,64}:(?!\d{1,5}/)[^\s@'\"<>]{1,200})@(?=[\w\[])",
        r"(?i)\b(?:bearer|basic)[ \t]{1,4}((?=[\w.~+/-]{0,40}(?:[\d=]|(?-i:[a-z][A-Z])))[\w.~+/=-]{8,})",
        r"(?i)\b(?:authorization|cookie)\\?['\"]?\]? ?[:=] {0,4}\\?['\"]?"
        r"(?:(?:bearer|basic|token) )?([^\r\n'\"\\]{4,})",
        r"\b(?:wandb|swanlab) login(?: {1,8}--?[\w-]{1,20}(?:=\S{1,200})?){0,4} {1,8}['\"]?([\w-]{16,})",
        r"\blogin\((?:key ?= ?)?['\"]([^'\"\n]{8,})",
        r"\b(?:curl|wget)\b[^\n]{0,300}? (?:-u|--user)[ =]?['\"]?([^\s'\":]{1,99}:[^\s'\"]+)",
        r"\b(?:sshpass|login|mysql)\b[^\n]{0,120}? -p ?['\"]?([^\s'\"$]{3,})",
        r"\blogin[ \t]{1,8}\S{1,99}\s{1,20}password[ \t]{1,8}(\S+)",
        r"(?i)\bpassw(?:or)?d (?:is |was )?(?:['\"](?=[^\s'\"]{4,200}['\"])|(?=[a-z]{0,40}[\d!#%&*@^]))"
        r"([^\s'\"]{4,200})",
        r"(?i)<(?:password|secret|token|api_?key)>([^<\n]{4,200})</",
        r"\becho ['\"]?([^\s'\"]{4,400})['\"]? {0,4}\|[^\n]{0,200}?--(?:password-stdin|with-token)",
        r"(?<![\w!#%&*^])(?=[\w!#%&*^]{0,40}\d)([A-Za-z][A-Za-z\d]{3,30}[!#%&*^][\w!#%&*^]{0,30})(?<=[\w!#%&*^]{8})",
        r"hooks\.slack\.com/\w{1,20}/([\w/-]{8,})",
        r"/api/webhooks/([\w/-]{8,})",
        r"(?i)[?&](?:sig|signature|key|code|x-amz-signature|x-goog-signature)=([^\s&'\"]{6,})",
    )
)
_KEY_IN_PROSE = re.compile(
    r"(?i)(?<![a-z])(?:key|token|secret|credentials?|auth)\\?['\"]?(?:[ :=,(]{1,4}[a-z]{1,12}){0,3}?"
    r"[ :=(]{1,4}\\?['\"]?([a-z0-9][\w+/=-]{15,400})(?![\w+/=-]|\.\w)"
)
_TOKEN = re.compile(r"[A-Za-z0-9_+-]{12,}={0,2}")
_BASE64 = re.compile(r"[A-Za-z0-9_+/-]{20,}={0,2}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HEX = re.compile(r"(?i)(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{16,}")
_COMMIT_CONTEXT = re.compile(r"(?i)(?:commit|git|hash|sha\d*|rev(?:ision)?|version|snapshots)[\W_]{1,4}(?:id\W{1,4})?$")
"""A wandb key looks like a git commit hash. Only the word before it distinguishes them."""
_PROGRAM_OUTPUT = re.compile(r"_Z[A-Z\d]\w+|(?:.*\+)?0x[0-9a-f]{1,16}|\d+e[-+]\d{1,3}")
"""A mangled C++ symbol, an address, or the decimals and exponent of a number."""
CLASS_NAME = re.compile(
    r"[A-Z][A-Za-z\d_]{0,60}"
    r"(?:For[A-Z][a-z]{3,20}[A-Za-z]{0,30}|ForCTC|Layer|Block|Model|Config|Tokenizer|Attention|MLP|Norm)"
)
"""The class name of a model or one of its parts. `GPTNeoXForCausalLM` would otherwise pass for a key."""
_READABLE = re.compile(r"[A-Z]?(?=[a-z]*[aeiouy])[a-z]{3,}")
_URL = re.compile(
    r"""\b(?P<scheme>[a-z][a-z0-9+]{1,12})://(?:[^\s/'"]{1,500}@)?(?P<host>[^\s/:?'"]{1,300})(?::\d{1,5})?/?"""
    r"""(?P<path>[^\s?'"<>]{0,2000})(?:\?(?P<query>[^\s'"<>]{1,4000}))?"""
)
_URL_WITHOUT_SCHEME = re.compile(r"""(?<![\w./-])((?:[\w-]{1,63}\.){1,8}(?:com|org|net|io|cn))/([^\s'"<>]{1,2000})""")
_REQUEST_PATH = re.compile(r"(?:\burl: |\b(?:GET|POST|PUT) )/(?!\S{1,300}/resolve/[^\s?]{1,300}(?!\S))(\S{1,4000})")
"""urllib3 prints the path without its host. The path of a Hub file is kept: it says which download failed."""
_FRAGMENT = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:\\{0,3}['"]\]?)?
    (?: \s{0,40},?\s{0,40}"?value"?:[ \t]{0,8}  # a name and a value, as Kubernetes lists them
      | (?::[ ]str)?[ \t]{0,40}(?:=>|:=|[:=](?![=:])|\.{3,80})[ \t]{0,40}
      | (?P<space>[ \t]{1,8}(?:\\\n[ \t]{0,40})?|(?<=['"]),\s{0,40})
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:\[\s{0,40}(?=['"])|[bfr](?=['"])|[|>][-+]?\s{1,80}|"?\$\{\w{1,80}:?-)?  # a list, a block, a shell's default
    (?: \\{0,3}"(?P<double>(?:[^"\\\n]|\\(?!\\{0,2}"[\s,}\]])[^\n]){0,4000})
      | '(?P<single>[^'\n]{0,4000})
      | (?P<bare>[^\s'"]{1,4000})
    )""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(r"[^\n]{0,200}?(?= #|$)", re.MULTILINE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(r"passw(?:or)?d|passphrase|secret|credential|apikey|accesskey|authtoken|connectionstring")
_SECRET_KEY_PREFIX = re.compile(
    "api|access|secret|private|account|license|wandb|ssh|auth|encryption|signing|client|service|app|subscription"
    "|master|openai|anthropic|hf|comet|neptune|storage|sas"
)
_TOKENIZER_PREFIX = re.compile(
    "pad|eos|bos|unk|sep|cls|mask|per|special|start|end|stop|next|last|first|new|image|video|audio|vision|pooling"
    "|unexpected|padding|decoder|sentinel|prefix|suffix|middle|eot|eod"
)
_COMPUTE_PASS_PREFIX = re.compile("forward|backward|fwd|bwd|first|second|single|one|two|multi|per|must|old|eval|test")
_HARMLESS_SUFFIXES = frozenset({"id", "ids", "file", "path", "dir", "name", "length", "len", "type", "url", "required"})
_PLACEHOLDER_VALUE = re.compile(
    r"(?i)(?:true|false|none|null|auto|yes|no|\*+|<[\w|/ ]+>|\[\w+\]|\$[\w{(].*|[{\[]\W*)[,;)}]*"
)
_CODE = re.compile(
    r"(?:os|args|self|cfg|config|\w{1,20}_args)\.[\w.]+(?:[\[(,)].*)?|[a-z_]*(?:token|key|password)[,)]*"
)


def split_name(name: str) -> list[str]:
    """Split a name in snake case, camel case or any other style into its words, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_secret_name(name: str, *, is_quoted: bool) -> bool:
    """Return whether a name denotes a secret. `is_quoted` means that it is certainly an identifier, not prose."""
    words = split_name(name)
    if not words or (words[-1] in _HARMLESS_SUFFIXES and words[-2:] != ["key", "id"]):
        return False
    if words[0] == "token" and name.isupper():
        return True
    if words[-1] == "token":
        return not any(map(_TOKENIZER_PREFIX.fullmatch, words[-2:-1]))
    if words[-1] == "key":
        return any(map(_SECRET_KEY_PREFIX.fullmatch, words[:-1])) or (name.isupper() and len(words) > 1)
    if words[-1] in ("pass", "pw", "pwd", "pat", "auth", "dsn", "sk", "ak", "creds", "cookie"):
        is_identifier = len(words) > 1 or name.startswith("--") or is_quoted or name in ("pwd", "Pwd")
        return is_identifier and name != "PWD" and not any(map(_COMPUTE_PASS_PREFIX.fullmatch, words[:-1]))
    return bool(_SECRET_WORD.search("".join(words)))


def _find_named_secrets(text: str) -> Iterator[Span]:
    end = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.end() < end:  # inside the last secret
            continue
        before = text[max(0, assignment.start() - 40) : assignment.start()]
        # A word follows "token" in prose too, so a space or a comma assigns a value only to a flag or a variable.
        name = assignment["name"]
        is_variable = name.startswith("--") or before.endswith(("ENV ", "setenv ", 'setdefault("', 'putenv("'))
        if (is_variable or not assignment["space"]) and is_secret_name(name, is_quoted=before.endswith(("'", '"'))):
            for start, end in _find_value(assignment, before):
                yield start, end


def _find_value(assignment: re.Match[str], before: str) -> Iterator[Span]:
    value = _VALUE.match(assignment.string, assignment.end())
    if value is None or value.lastgroup is None:
        return
    start, secret = value.start(value.lastgroup), value[value.lastgroup]
    if value.lastgroup == "bare":
        secret = (secret.partition("&")[0] if before.endswith(("?", "&")) else secret).rstrip(",;)}]\\")
        if _CODE.fullmatch(secret):
            return
        is_yaml = (
            ":" in assignment[0] and "pass" in assignment["name"].lower() and not before.rpartition("\n")[2].strip(" -")
        )
        if is_yaml and (rest := _REST_OF_LINE.match(assignment.string, start)):  # a password may have spaces
            secret = rest[0].rstrip()
    if secret and not _PLACEHOLDER_VALUE.fullmatch(secret) and not secret.startswith("--"):
        yield start, start + len(secret)


def _mixes_letters_and_digits(word: str) -> bool:
    """Return whether letters and digits alternate as in a key. In a name they do so mostly at separators."""
    return bool(re.search(r"\d", word)) and len(_FRAGMENT.findall(word)) - len(re.findall(r"[^\W_]+", word)) >= 4


def find_secrets(text: str) -> Iterator[Span]:
    """Find tokens, keys and passwords. The spans may overlap."""
    yield from (match.span() for pattern in (_PRIVATE_KEY, _VENDOR_TOKEN) for match in pattern.finditer(text))
    for pattern in _SECRET_CONTEXTS:
        yield from (match.span(1) for match in pattern.finditer(text) if not _PLACEHOLDER_VALUE.fullmatch(match[1]))
    yield from _find_named_secrets(text)
    yield from (match.span(1) for match in _KEY_IN_PROSE.finditer(text) if _mixes_letters_and_digits(match[1]))
    yield from find_random_tokens(text)


def find_random_tokens(text: str) -> Iterator[Span]:
    """Find words that a program generated: keys of any vendor, in hex, base64 or as a UUID."""
    yield from (match.span() for match in _UUID.finditer(text))
    for match in _TOKEN.finditer(text):
        if _PROGRAM_OUTPUT.fullmatch(match[0]) or _COMMIT_CONTEXT.search(
            text, max(0, match.start() - 30), match.start()
        ):
            continue
        if any(_HEX.fullmatch(part) or _is_generated(part) for part in re.split(r"[_+=-]", match[0])):
            yield match.span()
    for match in _BASE64.finditer(text):
        letters = re.sub(r"[\W_]", "", match[0])
        capitals = sum(map(str.isupper, letters))
        has_long_part = re.search(r"[A-Za-z0-9]{9}", match[0]) and not _PROGRAM_OUTPUT.fullmatch(match[0])
        is_padded = match[0].endswith("=") and len(match[0]) % 4 == 0 and "_" not in match[0]
        is_mixed = 0.25 * len(letters) < capitals < 0.7 * len(letters) and _is_generated(letters)
        if has_long_part and capitals and (is_padded or is_mixed):
            yield match.span()


def _is_generated(word: str) -> bool:
    """Return whether a word alternates between letters and digits too often, or is too unreadable, to be a name."""
    fragments = _FRAGMENT.findall(word)
    if len(word) < 12 or len(fragments) < 4 or CLASS_NAME.fullmatch(word) or re.search(r"\dx\d+x\d", word):
        return False
    numbers = sum(fragment.isdigit() for fragment in fragments)
    if numbers >= 4 or (numbers >= 2 and len(word) >= 16 and (word.islower() or word.isupper())):
        return True
    readable_share = sum(map(len, _READABLE.findall(word))) / len(word)
    mean_length = len(word) / len(fragments)
    if len(word) >= 24:
        return readable_share < 0.5 or mean_length < 3
    return readable_share < 0.35 or mean_length < 2.3 or (readable_share < 0.5 and mean_length < 2.8)


def find_url_paths(text: str) -> Iterator[Span]:
    """Find every URL's query, and the path of a web address that is not public. A webhook's path is its password."""
    for match in _URL.finditer(text):
        is_web = match["scheme"] in ("http", "https", "ws", "wss")
        if match["path"] and is_web and not is_public_host(match["host"]):
            yield match.start("path"), match.end()
        elif match["query"]:
            yield match.span("query")
    yield from (match.span(2) for match in _URL_WITHOUT_SCHEME.finditer(text) if not is_public_host(match[1]))
    yield from (match.span(1) for match in _REQUEST_PATH.finditer(text))
