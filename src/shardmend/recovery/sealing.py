"""Making a seal: one pass over the files, stripe by stripe, that hashes every block and writes the parity."""

from collections.abc import Iterator
from typing import NamedTuple

import xxhash
from isal.isal_zlib import crc32

from shardmend.recovery import parity as coding
from shardmend.recovery.seal_format import Seal, SealedFile, block_bytes_for, list_names, parity_names
from shardmend.storage.base import Output, Storage, join
from shardmend.transfer.executor import Progress
from shardmend.transfer.threads import run_all


class _Digest:
    def __init__(self) -> None:
        self.hash, self.crc = xxhash.xxh3_64(), 0

    def update(self, data: bytes | memoryview) -> None:
        self.hash.update(data)
        self.crc = crc32(data, self.crc)


class _Stripe(NamedTuple):
    number: int
    digests: dict[str, _Digest]
    parity: list[_Digest]


class _StripeWorker:
    def __init__(self, storage: Storage, root: str, sizes: dict[str, int], output: Output, parity: int) -> None:
        self._storage, self._root, self._sizes, self._output = storage, root, sizes, output
        self._parity_names = parity_names(parity)
        self._block_bytes = block_bytes_for(max(sizes.values()))
        self._buffer = memoryview(bytearray(self._block_bytes))

    def __call__(self, number: int) -> _Stripe:
        begin, parity = number * self._block_bytes, len(self._parity_names)
        digests = {name: _Digest() for name, size_bytes in self._sizes.items() if size_bytes > begin}
        stripe = _Stripe(number, digests, [_Digest() for _ in range(parity)])
        stripe_bytes = min(self._block_bytes, coding.padded(max(self._sizes.values()) - begin))
        for start, length in coding.slices(stripe_bytes, len(digests), parity):
            shards = self._shards(digests, begin + start, length)
            coded = coding.encode(shards, length, parity) if parity else ()
            for _ in shards:  # without parity nothing has read them yet
                pass
            for name, digest, data in zip(self._parity_names, stripe.parity, coded, strict=True):
                digest.update(data)
                self._output.write(name, begin + start, data)
        return stripe

    def _shards(self, digests: dict[str, _Digest], offset_bytes: int, length: int) -> Iterator[memoryview]:
        for name, digest in digests.items():
            data = self._buffer[: max(min(length, self._sizes[name] - offset_bytes), 0)]
            self._storage.read_into(join(self._root, name), offset_bytes, data)
            digest.update(data)
            yield data


def write_seal(
    storage: Storage, root: str, sizes: dict[str, int], output: Output, parity: int, progress: Progress | None
) -> Seal:
    """Seal the files of these names and sizes below `root`. The caller commits the output."""
    largest, total = max(sizes.values()), sum(sizes.values())
    block_bytes = block_bytes_for(largest)
    output.reserve(dict.fromkeys(parity_names(parity), coding.padded(largest)))
    # For each file, and then each parity: 8 bytes of hash and 4 of CRC for each block.
    lengths = [*sizes.values(), *[coding.padded(largest)] * parity]
    tables = [(bytearray(8 * -(-size // block_bytes)), bytearray(4 * -(-size // block_bytes))) for size in lengths]
    position, done = {name: index for index, name in enumerate(sizes)}, 0

    def collect(stripe: _Stripe) -> None:
        nonlocal done
        digests = {position[name]: digest for name, digest in stripe.digests.items()}
        for index, digest in [*digests.items(), *enumerate(stripe.parity, len(sizes))]:
            tables[index][0][8 * stripe.number : 8 * stripe.number + 8] = digest.hash.digest()
            tables[index][1][4 * stripe.number : 4 * stripe.number + 4] = digest.crc.to_bytes(4, "big")
        done += block_bytes * len(digests)

    run_all(
        range(-(-largest // block_bytes)),
        lambda: _StripeWorker(storage, root, sizes, output, parity),
        collect,
        lambda: progress(min(done, total), total) if progress else None,
        bytes_each=3 * coding.SLICES_BYTES if parity > 1 else 8 * block_bytes,
    )
    files = [SealedFile(size, hashes.hex(), crcs.hex()) for size, (hashes, crcs) in zip(lengths, tables, strict=True)]
    seal = Seal(block_bytes, dict(zip(sizes, files, strict=False)), files[len(sizes) :])
    for name in list_names(parity):
        output.put(name, seal.text)
    return seal
