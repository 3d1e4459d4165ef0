"""Where a text holds a secret: by its own shape, or by the name that it is given under.

Every pattern begins with a literal or at the edge of a word, and every gap in one is bounded, so the time is linear.
"""

import re
from collections.abc import Iterator

from shardmend.doctor.report.names import is_public

Span = tuple[int, int]

_SHAPED = re.compile(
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
_PLACED = tuple(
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
_MENTIONED = re.compile(
    r"(?i)(?<![a-z])(?:key|token|secret|credentials?|auth)\\?['\"]?(?:[ :=,(]{1,4}[a-z]{1,12}){0,3}?"
    r"[ :=(]{1,4}\\?['\"]?([a-z0-9][\w+/=-]{15,400})(?![\w+/=-]|\.\w)"
)
_TOKEN = re.compile(r"[A-Za-z0-9_+-]{12,}={0,2}")
_BASE64 = re.compile(r"[A-Za-z0-9_+/-]{20,}={0,2}")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_HEX = re.compile(r"(?i)(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{16,}")
_OF_A_COMMIT = re.compile(r"(?i)(?:commit|git|hash|sha\d*|rev(?:ision)?|version|snapshots)[\W_]{1,4}(?:id\W{1,4})?$")
"""wandb's keys look like git's commits, and only the word before one can tell."""
_OF_A_PROGRAM = re.compile(r"_Z[A-Z\d]\w+|(?:.*\+)?0x[0-9a-f]{1,16}|\d+e[-+]\d{1,3}")
"""A mangled C++ symbol, an address, or the decimals and exponent of a number."""
CLASS_NAME = re.compile(
    r"[A-Z][A-Za-z\d_]{0,60}"
    r"(?:For[A-Z][a-z]{3,20}[A-Za-z]{0,30}|ForCTC|Layer|Block|Model|Config|Tokenizer|Attention|MLP|Norm)"
)
"""Of a model or one of its parts. `GPTNeoXForCausalLM` would otherwise pass for a key."""
_READABLE = re.compile(r"[A-Z]?(?=[a-z]*[aeiouy])[a-z]{3,}")
_URL = re.compile(
    r"""\b(?P<scheme>[a-z][a-z0-9+]{1,12})://(?:[^\s/'"]{1,500}@)?(?P<host>[^\s/:?'"]{1,300})(?::\d{1,5})?/?"""
    r"""(?P<path>[^\s?'"<>]{0,2000})(?:\?(?P<query>[^\s'"<>]{1,4000}))?"""
)
_WITHOUT_A_SCHEME = re.compile(r"""(?<![\w./-])((?:[\w-]{1,63}\.){1,8}(?:com|org|net|io|cn))/([^\s'"<>]{1,2000})""")
_REQUESTED = re.compile(r"(?:\burl: |\b(?:GET|POST|PUT) )/(?!\S{1,300}/resolve/[^\s?]{1,300}(?!\S))(\S{1,4000})")
"""urllib3 prints the path without its host. That of a file on the Hub says which download failed."""
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_GIVEN = re.compile(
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
_REST_OF_A_LINE = re.compile(r"[^\n]{0,200}?(?= #|$)", re.MULTILINE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ALWAYS = re.compile(r"passw(?:or)?d|passphrase|secret|credential|apikey|accesskey|authtoken|connectionstring")
_KINDS_OF_KEY = re.compile(
    "api|access|secret|private|account|license|wandb|ssh|auth|encryption|signing|client|service|app|subscription"
    "|master|openai|anthropic|hf|comet|neptune|storage|sas"
)
_OF_A_VOCABULARY = re.compile(
    "pad|eos|bos|unk|sep|cls|mask|per|special|start|end|stop|next|last|first|new|image|video|audio|vision|pooling"
    "|unexpected|padding|decoder|sentinel|prefix|suffix|middle|eot|eod"
)
_OF_A_PASS = re.compile("forward|backward|fwd|bwd|first|second|single|one|two|multi|per|must|old|eval|test")
_NOT_THE_SECRET = frozenset({"id", "ids", "file", "path", "dir", "name", "length", "len", "type", "url", "required"})
_NO_SECRET = re.compile(r"(?i)(?:true|false|none|null|auto|yes|no|\*+|<[\w|/ ]+>|\[\w+\]|\$[\w{(].*|[{\[]\W*)[,;)}]*")
_CODE = re.compile(
    r"(?:os|args|self|cfg|config|\w{1,20}_args)\.[\w.]+(?:[\[(,)].*)?|[a-z_]*(?:token|key|password)[,)]*"
)


def name_words(name: str) -> list[str]:
    """Split a name in any style of spelling into its words, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_secret_name(name: str, *, is_quoted: bool) -> bool:
    """Tell whether a name is that of a secret. `is_quoted` means that it is certainly a name, and no word of prose."""
    words = name_words(name)
    if not words or (words[-1] in _NOT_THE_SECRET and words[-2:] != ["key", "id"]):
        return False
    if words[0] == "token" and name.isupper():
        return True
    if words[-1] == "token":
        return not any(map(_OF_A_VOCABULARY.fullmatch, words[-2:-1]))
    if words[-1] == "key":
        return any(map(_KINDS_OF_KEY.fullmatch, words[:-1])) or (name.isupper() and len(words) > 1)
    if words[-1] in ("pass", "pw", "pwd", "pat", "auth", "dsn", "sk", "ak", "creds", "cookie"):
        is_marked = len(words) > 1 or name.startswith("--") or is_quoted or name in ("pwd", "Pwd")
        return is_marked and name != "PWD" and not any(map(_OF_A_PASS.fullmatch, words[:-1]))
    return bool(_ALWAYS.search("".join(words)))


def _named(text: str) -> Iterator[Span]:
    end = 0
    for given in _GIVEN.finditer(text):
        if given.end() < end:  # inside the last secret
            continue
        before = text[max(0, given.start() - 40) : given.start()]
        # In prose a word follows "token" too. A mere space or comma gives a value only to a flag or a variable.
        is_set = given["name"].startswith("--") or before.endswith(("ENV ", "setenv ", 'setdefault("', 'putenv("'))
        if (is_set or not given["space"]) and is_secret_name(given["name"], is_quoted=before.endswith(("'", '"'))):
            for start, end in _value_of(given, before):
                yield start, end


def _value_of(given: re.Match[str], before: str) -> Iterator[Span]:
    value = _VALUE.match(given.string, given.end())
    if value is None or value.lastgroup is None:
        return
    start, found = value.start(value.lastgroup), value[value.lastgroup]
    if value.lastgroup == "bare":
        found = (found.partition("&")[0] if before.endswith(("?", "&")) else found).rstrip(",;)}]\\")
        if _CODE.fullmatch(found):
            return
        is_yaml = ":" in given[0] and "pass" in given["name"].lower() and not before.rpartition("\n")[2].strip(" -")
        if is_yaml and (rest := _REST_OF_A_LINE.match(given.string, start)):  # a password may have spaces
            found = rest[0].rstrip()
    if found and not _NO_SECRET.fullmatch(found) and not found.startswith("--"):
        yield start, start + len(found)


def _is_random(word: str) -> bool:
    """A name changes between letters and digits at its separators, and a key anywhere."""
    return bool(re.search(r"\d", word)) and len(_PIECE.findall(word)) - len(re.findall(r"[^\W_]+", word)) >= 4


def secrets_in(text: str) -> Iterator[Span]:
    yield from (match.span() for pattern in (_PRIVATE_KEY, _SHAPED) for match in pattern.finditer(text))
    for pattern in _PLACED:
        yield from (match.span(1) for match in pattern.finditer(text) if not _NO_SECRET.fullmatch(match[1]))
    yield from _named(text)
    yield from (match.span(1) for match in _MENTIONED.finditer(text) if _is_random(match[1]))
    yield from random_tokens_in(text)


def random_tokens_in(text: str) -> Iterator[Span]:
    """Find the words that were generated and not written: keys of any vendor, in hex, base64 or as a UUID."""
    yield from (match.span() for match in _UUID.finditer(text))
    for match in _TOKEN.finditer(text):
        if _OF_A_PROGRAM.fullmatch(match[0]) or _OF_A_COMMIT.search(text, max(0, match.start() - 30), match.start()):
            continue
        if any(_HEX.fullmatch(part) or _is_generated(part) for part in re.split(r"[_+=-]", match[0])):
            yield match.span()
    for match in _BASE64.finditer(text):
        letters = re.sub(r"[\W_]", "", match[0])
        capitals = sum(map(str.isupper, letters))
        has_long_part = re.search(r"[A-Za-z0-9]{9}", match[0]) and not _OF_A_PROGRAM.fullmatch(match[0])
        is_padded = match[0].endswith("=") and len(match[0]) % 4 == 0 and "_" not in match[0]
        is_mixed = 0.25 * len(letters) < capitals < 0.7 * len(letters) and _is_generated(letters)
        if has_long_part and capitals and (is_padded or is_mixed):
            yield match.span()


def _is_generated(word: str) -> bool:
    """Tell whether a run of letters and digits changes between them too often, and reads too badly, to be a name."""
    chunks = _PIECE.findall(word)
    if len(word) < 12 or len(chunks) < 4 or CLASS_NAME.fullmatch(word) or re.search(r"\dx\d+x\d", word):
        return False
    numbers = sum(chunk.isdigit() for chunk in chunks)
    if numbers >= 4 or (numbers >= 2 and len(word) >= 16 and (word.islower() or word.isupper())):
        return True
    readable_share = sum(map(len, _READABLE.findall(word))) / len(word)
    mean_piece_chars = len(word) / len(chunks)
    if len(word) >= 24:
        return readable_share < 0.5 or mean_piece_chars < 3
    return readable_share < 0.35 or mean_piece_chars < 2.3 or (readable_share < 0.5 and mean_piece_chars < 2.8)


def url_paths_in(text: str) -> Iterator[Span]:
    """Find every URL's query, and the path of a web address that is not public. A webhook's path is its password."""
    for match in _URL.finditer(text):
        is_web = match["scheme"] in ("http", "https", "ws", "wss")
        if match["path"] and is_web and not is_public(match["host"]):
            yield match.start("path"), match.end()
        elif match["query"]:
            yield match.span("query")
    yield from (match.span(2) for match in _WITHOUT_A_SCHEME.finditer(text) if not is_public(match[1]))
    yield from (match.span(1) for match in _REQUESTED.finditer(text))
