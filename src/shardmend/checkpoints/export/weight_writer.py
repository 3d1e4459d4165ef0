"""Streaming covers into the weight files of an output."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import get_args

import numpy as np
from isal.isal_zlib import crc32

from shardmend.checkpoints.export.model import Export
from shardmend.checkpoints.formats import manifest, model_files
from shardmend.checkpoints.recovery.audit import analyze_pass
from shardmend.checkpoints.recovery.bad_values import may_be_infinite
from shardmend.checkpoints.recovery.damage import Damage, ReadPlan
from shardmend.checkpoints.recovery.zero_weights import find_zero_weights
from shardmend.checkpoints.transfer.executor import Executor, Progress, produce
from shardmend.checkpoints.transfer.jobs import needs_order
from shardmend.checkpoints.transfer.plan import LowRank, Task, TensorSource, tasks_for
from shardmend.checkpoints.writing.result import public_name
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_names
from shardmend.storage.base import Output, Storage
from shardmend.tensors.dtypes import FLOAT16, FLOAT32, DType
from shardmend.tensors.tensor import Label, Tensor


class WeightWriter:
    def __init__(
        self,
        export: Export,
        weights: Mapping[str, Tensor],
        read_plans: Mapping[str, ReadPlan],
        dtype: DType | None,
        max_shard_bytes: int,
    ) -> None:
        self._weights, self._covers, self._updates = weights, read_plans, export.updates
        self._sources: dict[str, dict[str, TensorSource]] = {}
        """For each file, its tensors' sources, which are keyed by the checkpoint's names."""
        self.files: list[model_files.WeightFile] = []
        self.indexes: dict[str, bytes] = {}
        for stem, names in export.stems.items():
            sources = {name: self._source(original, dtype) for name, original in names.items()}
            specs = {name: (source.dtype, source.shape) for name, source in sources.items()}
            files = model_files.lay_out(stem, specs, max_shard_bytes)
            self.files += files
            self.indexes |= model_files.index_for(stem, files)
            self._sources |= {file.name: {name: sources[name] for name in file.tensors} for file in files}

    def _source(self, name: str, dtype: DType | None) -> TensorSource:
        tensor = self._weights[name]
        target = dtype if dtype and tensor.dtype.castable and tensor.role != "moment" else tensor.dtype
        return TensorSource(name, tensor.shape, target, self._covers[name].chunks)

    def stream(
        self,
        storage: Storage,
        output: Output,
        damage: Damage,
        expected_names: Collection[str],
        progress: Progress | None,
    ) -> bool:
        """Write every tensor, and add to `damage` what is wrong with the bytes. Returns whether a bit was mended."""
        sources = [source for held in self._sources.values() for source in held.values()]
        output.reserve({file.name: file.size_bytes for file in self.files})
        self._executor = Executor(damage.mend(storage), progress, sum(source.size_bytes for source in sources))
        factors = [self._source(name, None) for update in self._updates.values() for name in (update.a, update.b)]
        self._executor.run(tasks_for(None, 0, factors))
        updated = partial(self._updated, damage.mend(storage))
        tasks = (task for file in self.files for task in self._tasks(file, updated, headed=needs_order(output)))
        self._executor.write(tasks, output, digest=True)
        records = (chunk.array.checksum_range for source in sources + factors for chunk in source.chunks)
        mended = analyze_pass(storage, self._executor, self._weights, records, damage)
        copies = ((source.key, source.chunks) for source in sources + factors)
        find_zero_weights(self._executor.zeros, self._weights, copies, expected_names, damage)
        return bool(mended)

    def _tasks(
        self, file: model_files.WeightFile, updated: Callable[[TensorSource], TensorSource], *, headed: bool
    ) -> Iterator[Task]:
        sources = map(updated, self._sources[file.name].values())
        if headed:
            return tasks_for(file.name, 0, chain([file.header], sources))
        return tasks_for(file.name, len(file.header), sources)

    def _updated(self, storage: Storage, source: TensorSource) -> TensorSource:
        """LoRA's two factors are read when their matrix's turn comes, so only a few are in memory at a time."""
        update = self._updates.get(source.key)
        if update is None:
            return source
        a, b = (
            np.frombuffer(produce(Executor(storage), [factor]), np.float32).reshape(factor.shape)
            for factor in (self._source(name, FLOAT32) for name in (update.a, update.b))
        )
        with np.errstate(all="ignore"):
            b *= np.float32(update.scale)
        return source._replace(update=LowRank(a.T, b.T) if update.is_transposed else LowRank(b, a))

    def refuse_overflow(self, dtype: DType | None) -> None:
        """A mask at float32's lowest value is as good at -inf in bfloat16, which has the same range."""
        names = sorted(
            {
                name
                for name, _, kind in self._executor.anomalies
                if kind == "overflow" and (dtype == FLOAT16 or not may_be_infinite(name, self._weights[name]))
            }
        )
        if names and not dtype:
            raise ShardmendError(
                f"{format_names(names)} would hold values that are not finite once the adapter is added.",
                "Add --dtype fp32.",
            )
        if names and dtype:
            wider = "--dtype bf16, which has the range of fp32, or " if dtype == FLOAT16 else ""
            raise ShardmendError(
                f"{format_names(names)} holds finite values that would become infinite in {dtype.name}.",
                f"Use {wider}no --dtype.",
            )

    def _label(self, key: str) -> Label:
        """A sum is as doubtful as the most doubtful of its terms."""
        terms = [key, *self._updates[key][:2]] if key in self._updates else [key]
        return max((self._covers[term].label for term in terms), key=get_args(Label).index)

    def finish(self, output: Output) -> tuple[dict[str, int], dict[str, manifest.Entry]]:
        """Write the headers, last, so that an unfinished file does not open. Returns the manifest's content."""
        for file in () if needs_order(output) else self.files:
            output.write(file.name, 0, file.header)
        entries = {
            name: manifest.Entry(
                self._label(key),
                file,
                dtype,
                shape,
                self._executor.digest(key),
                _by_public_name(self._covers[key].borrowed_elements()),
            )
            for file, sources in self._sources.items()
            for name, (key, shape, dtype, *_) in sources.items()
        }
        return {file.name: crc32(file.header) for file in self.files}, entries


def _by_public_name(elements: Mapping[str, int]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for file, count in elements.items():
        counts[public_name(file, is_file=True)] += count
    return dict(counts)


def are_equal(storage: Storage, weights: Mapping[str, Tensor], read_plans: Mapping[str, ReadPlan], *names: str) -> bool:
    """DCP stores a tied weight under each of its names, with nothing to say that they are one."""
    first, second = (weights[name] for name in names)
    if (
        first.shape != second.shape
        or first.copies == second.copies
        or any(read_plans[n].label == "lost" for n in names)
    ):
        return first.shape == second.shape
    executor = Executor(storage)
    sources = [TensorSource(name, first.shape, first.dtype, read_plans[name].chunks) for name in names]
    executor.run(tasks_for(None, 0, sources), digest=True)
    return len({executor.digest(name) for name in names}) == 1
