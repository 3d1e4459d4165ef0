"""Fuzz one parser with atheris. For any input, it has to return or raise `ShardmendError`.

    pip install atheris
    python fuzz/containers.py pickle|zip|legacy|safetensors|dcp CORPUS -max_total_time=600 -rss_limit_mb=512 -timeout=5

An empty CORPUS folder is first filled from the checkpoints in tests/data, and with torch for the legacy form.
"""

import contextlib
import subprocess
import sys
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shardmend"]):
    from shardmend.checkpoints.containers import checked, inert_pickle, zip_archive
    from shardmend.checkpoints.formats import state_tree, torch_state
    from shardmend.checkpoints.formats.dcp import metadata_file
    from shardmend.checkpoints.formats.part import Folder, ReadOptions
    from shardmend.findings.errors import ShardmendError
    from shardmend.storage.local import LocalStorage
    from shardmend.storage.overlay import Overlay, file_from_bytes

DATA = Path(__file__).parent.parent / "tests/data"
SAVE_SCRIPT = """
import sys, torch
for number, value in enumerate([torch.nn.Linear(2, 2), {"model": {"a.weight": torch.ones(2, 3).T.half()}, "step": 1}]):
    torch.save(value, f"{sys.argv[1]}/{number}", _use_new_zipfile_serialization=sys.argv[2] == "zip")
"""


def storage_with(data):
    """Return a storage whose only file is in memory."""
    return Overlay(LocalStorage(), {"/fuzz/input": file_from_bytes(data)})


def fuzz_pickle(data):
    with checked.parsing("input"):
        pickle = inert_pickle.unpickle(data)
        list(state_tree.leaves(pickle.value, pickle.end))


def fuzz_file(data):
    folder = Folder(storage_with(data), "/fuzz", {})
    metadata = torch_state.standalone_file(folder, "input").read(ReadOptions(optimizer=True))
    for tensor in [*metadata.weights.values(), *metadata.optimizer_tensors.values()]:
        for _, array in tensor.copies[0].chunks:
            assert array.checksum_range.truncated_at is not None or array.offset_bytes + array.span_bytes <= len(data)


def fuzz_dcp(data):
    metadata_file.read_dcp_metadata(storage_with(data), "/fuzz/input")


def seed_corpus(target, corpus):
    if target in ("zip", "legacy"):
        subprocess.run([sys.executable, "-c", SAVE_SCRIPT, corpus, target], check=True)
        return
    pattern = {"pickle": "*.pt", "safetensors": "*.safetensors", "dcp": ".metadata"}[target]
    for number, path in enumerate(sorted(DATA.rglob(pattern), key=lambda path: path.stat().st_size)[:12]):
        data = path.read_bytes()
        if target == "pickle":
            with zipfile.ZipFile(path) as archive:
                data = archive.read(archive.namelist()[0])
        (corpus / str(number)).write_bytes(data)


class AnyCrc:
    """Equal to every checksum, so that a mutated pickle gets past its CRC to the code behind it."""

    def __eq__(self, other):
        return True

    __hash__ = None


def main():
    target, corpus = sys.argv.pop(1), Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    if not any(corpus.iterdir()):
        seed_corpus(target, corpus)
    zip_archive.crc32 = lambda data: AnyCrc()
    parse = {"pickle": fuzz_pickle, "dcp": fuzz_dcp}.get(target, fuzz_file)

    def test_one_input(data):
        with contextlib.suppress(ShardmendError):
            parse(data)

    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
