"""Finds the auxiliary files of a model: its config, generation config, tokenizer, chat template and custom code."""

import re
from collections.abc import Iterable

from shardmend.checkpoints.formats.part import Folder
from shardmend.checkpoints.loading.auxiliary_reader import read_auxiliary_file
from shardmend.checkpoints.loading.locate import CheckpointPaths
from shardmend.findings import catalogue
from shardmend.findings.errors import DamagedFileError
from shardmend.findings.finding import Finding
from shardmend.models.families import Config
from shardmend.storage.base import Storage, is_folder, join
from shardmend.storage.text import as_utf8, read_json, read_whole_file

_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|tokenizer\.model(\.v\d+)?|(special_tokens_map|added_tokens|vocab|tekken|normalizer)\.json"
    r"|(vocab|merges)\.txt|(spiece|sentencepiece(\.bpe)?|spm)\.model|(source|target)\.spm|.+\.tiktoken|bpe\.codes"
)
# Each group comes from a single folder: a vocabulary from one place and its settings from another would not agree.
_FILE_GROUPS = {
    "tokenizer": _TOKENIZER,
    "generation config": re.compile(r"generation_config\.json"),
    "processor": re.compile(r"(video_)?(pre)?processor_config\.json"),
}
_CHAT_TEMPLATE = re.compile(r"chat_template\.(jinja|json)")
_TEMPLATE_FOLDER = "additional_chat_templates"
_CODE = re.compile(r"(?!zero_to_)\w+\.py")
_SHARD_SUFFIX = r"(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
WEIGHT_FILE = re.compile(rf"(adapter_|pytorch_|diffusion_pytorch_)?model{_SHARD_SUFFIX}")
_SETTINGS = re.compile(
    r"(adapter_|generation_|(video_)?(pre)?processor_)?config\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)


def auxiliary_folders(storage: Storage, paths: CheckpointPaths) -> list[str]:
    """Return the folders that may hold the checkpoint's auxiliary files, nearest first."""
    folders = [paths.path, paths.home, join(paths.home, "huggingface"), *paths.outer]
    return [folder for folder in dict.fromkeys(folders) if is_folder(storage, folder)]


def read_model_config(storage: Storage, folder: str) -> tuple[Config, str] | None:
    """Return a folder's Transformers config and its path, or None. Other tools use the name `config.json` too."""
    path = join(folder, "config.json")
    if storage.stat(path) is None:
        return None
    config = read_json(storage, path)
    return (config, path) if {"model_type", "architectures", "_class_name"} & config.keys() else None


def find_config(storage: Storage, paths: CheckpointPaths) -> tuple[Config, str] | None:
    """Return the Transformers config that is nearest to a checkpoint and its path, or None."""
    return next(
        filter(None, (read_model_config(storage, folder) for folder in auxiliary_folders(storage, paths))), None
    )


def is_auxiliary_file(name: str) -> bool:
    """Return whether a file belongs to a tokenizer, a generation config, a processor or a chat template."""
    return any(pattern.fullmatch(name) for pattern in [*_FILE_GROUPS.values(), _CHAT_TEMPLATE])


def is_model_file(name: str) -> bool:
    """Return whether `save_pretrained` gives this name to weights, a config or a tokenizer's file."""
    return bool(WEIGHT_FILE.fullmatch(name) or _SETTINGS.fullmatch(name)) or ("/" not in name and has_tokenizer([name]))


def collect_auxiliary_files(
    own: list[Folder], base: Folder | None, config_path: str, findings: list[Finding], *, substitute: bool = False
) -> dict[str, bytes]:
    """Return the auxiliary files other than the config, each group from the first folder that has it.

    A damaged group is left out, and an error is added to `findings`. The next folder's may differ from it, as a
    tokenizer without the added tokens does, so that is used instead only with `substitute`.
    """
    files: dict[str, bytes] = {}
    folders = [*own, base] if base else own
    for kind, pattern in _FILE_GROUPS.items():
        for folder in folders:
            names = [name for name in folder.files() if pattern.fullmatch(name)]
            group = _read_group(folder, names, findings)
            files |= group
            if group and pattern is _TOKENIZER:
                files |= _read_group(folder, _list_templates(folder), findings)
                files |= _read_custom_code(folder, group.get("tokenizer_config.json", b""), findings)
            if group and folder is not folders[0]:
                findings.append(catalogue.ADJUSTED(f"The {kind} was taken from this folder.", folder.path))
            if group or (names and not substitute):
                break
    # The template that the run saved is the one that it was trained with, whichever tokenizer is used.
    if template_folder := next(filter(_list_templates, own), None):
        files = {name: data for name, data in files.items() if "chat_template" not in name}
        files |= _read_group(template_folder, _list_templates(template_folder), findings)
    for folder in folders:
        if folder.path_of("config.json") == config_path:
            files |= _read_custom_code(folder, read_whole_file(folder.storage, config_path), findings)
    return files


def has_tokenizer(files: Iterable[str]) -> bool:
    """Return whether any of these file names is a tokenizer's."""
    return any(map(_TOKENIZER.fullmatch, files))


def _list_templates(folder: Folder) -> list[str]:
    names = list(filter(_CHAT_TEMPLATE.fullmatch, folder.files()))
    if _TEMPLATE_FOLDER in folder.folders():
        extra = folder.child(_TEMPLATE_FOLDER).files()
        names += [f"{_TEMPLATE_FOLDER}/{name}" for name in extra if name.endswith(".jinja")]
    return names


def _read_custom_code(folder: Folder, config: bytes, findings: list[Finding]) -> dict[str, bytes]:
    """Read the modules that a config's `auto_map` names, and those that they import. They are never run."""
    unread = {name.removesuffix(".py"): name for name in filter(_CODE.fullmatch, folder.files())}
    auto_map = as_utf8(config).partition(b'"auto_map"')[2].partition(b"}")[0]
    files: dict[str, bytes] = {}
    pending = re.findall(rb'["-](\w+)\.\w+"', auto_map)
    while pending:
        if name := unread.pop(pending.pop().decode(), None):
            files |= _read_group(folder, [name], findings)
            pending += re.findall(rb"(?m)^\s*from \.(?: import )?(\w+)", files.get(name, b""))
    return files


def _read_group(folder: Folder, names: list[str], findings: list[Finding]) -> dict[str, bytes]:
    """Return all of the files, or none if one is damaged."""
    try:
        return {name: read_auxiliary_file(folder.storage, folder.path_of(name)) for name in names}
    except DamagedFileError as error:
        fix = (
            "Copy the file again. Otherwise `repair` writes the model without it, and "
            f"--accept {catalogue.BAD_SIDE_FILE.id} uses the one from --base or from the run's folder instead."
        )
        findings.append(catalogue.BAD_SIDE_FILE(error.finding.message, error.finding.file, fix=fix, heuristic=True))
        return {}
