"""Decides which settings a report may show. A value is omitted unless its name and its form are both harmless.

Trainers invent their own flags, so a name is judged by its words: `lora_dropout` is a quantity, `attn_implementation`
is a choice, and `config_file` is a path. A name that is missing here costs a report one value, and leaks nothing.
"""

import re
from dataclasses import dataclass, field

from shardmend.doctor.report.secrets import CLASS_NAME, find_random_tokens, is_secret_name, split_name

OMITTED = "<omitted>"


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_QUANTITY_WORDS = _word_set(
    "size sizes steps step len length epochs epoch iters iterations samples examples tokens batch bs num max min lr "
    "rate ratio decay eps epsilon beta betas alpha dropout norm clipping scale window threshold distance dim heads "
    "layers embeddings positions ctx embd theta factor range interval freq limit timeout time seed port rank ranks "
    "nodes nnodes nproc ntasks processes machines workers threads cpus gpus gpu devices mem memory stage version "
    "base count depth params parameters warmup nccl cuda"
)
_PERSONAL_WORDS = _word_set("account phone mobile card chat pin otp code user wallet auth login cred sms")
_CHOICE_ENDINGS = _word_set(
    "type types dtype precision backend strategy policy prefetch implementation impl device optim optimizer scheduler "
    "style mode level act activation architectures wrap modules launcher environment fsdp gres signal resources "
    "ifname hca algo proto subsys provider debug verbosity format"
)
_CHOICE_NAMES = _word_set(
    "report_to fsdp_reshard_after_forward activation_function tag_validation pytorch_cuda_alloc_conf "
    "pytorch_alloc_conf torch_cuda_arch_list torch_logs nccl_net cublas_workspace_config main_training_function"
)
_PATH_NAMES = _word_set(
    "model model_name model_path model_id model_name_or_path name_or_path pretrained_model_name_or_path base_model "
    "output_dir resume_from_checkpoint deepspeed deepspeed_config deepspeed_config_file ds_config config config_file "
    "fsdp_config nvme_path offload_optimizer_nvme_path offload_param_nvme_path cuda_home m module"
)

_CONSTANT = re.compile(
    r"(?i)|true|false|none|null|auto|yes|no|on|off|all|nan|-?inf|cpu|nvme|meta|cuda(?::\d{1,2})?|nccl|gloo|utf-8|fork|spawn"
    r"|(?:torch\.)?(?:fp|bf|b?float|u?int)(?:8|16|32|64)|(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::[\d,]{1,40})?"
)
_SMALL_NUMBER = re.compile(r"-?(?:\d{1,3}(?:\.\d{0,20})?|\.\d{1,20})(?:[eE][-+]?\d{1,2})?")
_QUANTITY = re.compile(
    r"-?\d{1,9}(?:000){0,2}(?:_\d{3}){0,3}(?:\.\d{1,20}){0,3}(?:\.dev\d)?(?:[eE][-+]?\d{1,2}|[kKmMgGtT]i?[bB]?)?"
    r"|\d{1,3}(?:[,:-]\d{1,3}){1,63}|(?:gpu|[a-z]\d{2,3}):\d{1,3}|gpu"
)
_CHOICE = re.compile(r"[\w.,:;=^@+ -]{1,200}", re.ASCII)
_PATH = re.compile(r"[\w./~+-]{1,300}")
_SCRIPT_OR_CONFIG = re.compile(r".*\.(?:py|sh|json|ya?ml|toml)")
_VARIABLE = re.compile(r"\$(?:\{([A-Z_]+|[a-z_]+|\d)(?:\[@\])?\}|([A-Z_]+|[a-z_]+|\d)\b|@)")
_WITH_DEFAULT = re.compile(r"\$\{[A-Za-z_]+:?[-=](.*)\}")
_IDENTIFIER = re.compile(r"(?!.*\d{4})[A-Za-z_][A-Za-z\d_.-]{0,99}")
_PASSWORD_LIKE = re.compile(r"(?=.*[A-Za-z])(?:[A-Za-z]*\d[A-Za-z\d]*|.*[!#%&*@^].*|(?=.*\d)(?=.*[a-z][A-Z]).*)")
_WORD = re.compile(r"""\w[^\s'"=:,;/(){}\[\]]{6,200}\w""")
_FOLDER = re.compile(r"(?<![^\s/])[\w.-]{8,200}(?=/)")


def is_constant(value: str) -> bool:
    """Return whether a value is one of the few words, such as `auto` and `bf16`, that are harmless under any name."""
    return bool(_CONSTANT.fullmatch(value))


def is_identifier(name: str) -> bool:
    """Return whether a key, flag or variable looks like an identifier, and not like a password in its place."""
    if not _IDENTIFIER.fullmatch(name) or any(find_random_tokens(name)):
        return False
    return name.islower() or name.isupper() or not re.search(r"\d", name)


def is_variable(word: str) -> bool:
    """Return whether a word only refers to shell variables."""
    return "$" in word and not _VARIABLE.sub("", word).strip()


def is_script_or_config(word: str) -> bool:
    """Return whether a word is the local path of a script or a config."""
    return bool(_SCRIPT_OR_CONFIG.fullmatch(word)) and _is_path(word)


def is_harmless(name: str, value: str) -> bool:
    """Return whether a report may show the value of this flag, variable or key."""
    if default := _WITH_DEFAULT.fullmatch(value):
        value = default[1]
    if is_constant(value):
        return True
    name = name.rpartition(".")[2]
    words = split_name(name)
    if not words or is_secret_name(name, is_quoted=True) or _PERSONAL_WORDS.intersection(words):
        return False
    if _SMALL_NUMBER.fullmatch(value) and name != "p":
        return True
    if "_".join(words) in _PATH_NAMES:
        return _is_path(value)
    if words[-1] in ("addr", "ip", "endpoint"):
        return is_variable(value.replace(":", ""))
    is_quantity = words[-2:] == ["token", "id"] or (words[-1] != "id" and not _QUANTITY_WORDS.isdisjoint(words))
    if is_quantity and (_QUANTITY.fullmatch(value) or is_variable(value)):
        return True
    if words[-1] in _CHOICE_ENDINGS or "_".join(words) in _CHOICE_NAMES:
        return bool(_CHOICE.fullmatch(_VARIABLE.sub("x", value))) and not any(find_random_tokens(value))
    return False


def _is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(_VARIABLE.sub("x", value))) and not any(find_random_tokens(value))


@dataclass
class Omissions:
    """Records which of the user's values a report shows, and which it omits."""

    shown_values: set[str] = field(default_factory=set)
    omitted_values: set[str] = field(default_factory=set)
    omitted_commands: int = 0

    def filter_value(self, name: str, value: str) -> str:
        """Return the value if it is harmless under this name, and otherwise `OMITTED`."""
        if not is_harmless(name, value):
            return self.omit(value)
        self.shown_values.add(value)
        return value

    def omit(self, value: str) -> str:
        """Record that a value is omitted, and return `OMITTED`."""
        self.omitted_values.add(value)
        return OMITTED

    def find_possible_passwords(self, user_texts: list[str], report_texts: list[str]) -> list[str]:
        """Return the words of the omitted values and of the user's texts that look like passwords.

        An error message may repeat one with nothing around it to say what it is. Ordinary words and the folders
        of the report's paths are not listed, because replacing them everywhere would ruin the traceback.
        """
        shown = {word for value in self.shown_values for word in _WORD.findall(value)}
        shown |= {folder for text in report_texts for folder in _FOLDER.findall(text)}
        words = {word for text in [*self.omitted_values, *user_texts] for word in _WORD.findall(text)} - shown
        return sorted(
            word
            for word in words
            if _PASSWORD_LIKE.fullmatch(word) and not is_constant(word) and not CLASS_NAME.fullmatch(word)
        )
