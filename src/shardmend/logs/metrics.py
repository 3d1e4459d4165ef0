"""Metrics from the lines of the Trainer, DeepSpeed, Lightning, Megatron and plain scripts.

All of them print a name and then a number, so one scanner serves, with a table of the names in use.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

from shardmend.findings.formatting import shorten
from shardmend.logs.parse.events import Line, Sample

NAMES = {
    "total_loss": r"(?<!val )(?<!test )(?<!valid )total loss",
    "other": r"(eval|val|valid|validation|test|dev|best|aux|z|max|total|min|initial|init|warmup|per|save|logging)"
    r" (loss|lr|steps?|loss scale)|total mem\w*"
    r"|(nan|skipped|of|train|accumulation) iterations?|attempted loss scale",
    "loss_scale": r"loss ?scale(?: to)?|cur scale|reducing to",
    "loss": r"(?:crossentropy|ce|lm|nll|train)?loss(?: step| epoch| avg| train(?: total)?)?",
    "grad_norm": r"grad(?:ient)?s? ?norm|gnorm|norm",
    "learning_rate": r"lr|learning rate",
    "epoch": r"epoch",
    "batches": r"batches|(?:steps|iter(?:ation)?s) per epoch|len (?:train )?(?:data)?loader",
    "skipped": r"skipped",
    "data_seconds": r"data(?: ?time| wait| load(?:ing|er)?(?: time)?)?|(?:data)?loader(?: wait| time)?|batch generator"
    r"|(?:waiting )?for (?:data|input|batch)|fetch(?: time)?|load time",
    "comm_seconds": r"(?:comms?|communication|collectives?|nccl)(?: time| wait)?"
    r"|all ?gather(?: into tensor| base| time| wait)?",
    "scatter_seconds": r"reduce ?scatter(?: tensor| time)?",
    "compute_seconds": r"(?<!ward )compute(?: time)?|(?:gpu|model) time|fwd bwd|forward backward",
    "forward_seconds": r"(?:fwd|forward)(?: time| compute| microstep)?",
    "backward_seconds": r"(?:bwd|backward)(?: time| compute| microstep)?",
    "optimizer_seconds": r"optimizer(?: step)?(?: time)?|optim?(?: step| time)|step microstep",
    "step_seconds": r"(?:step|iter|iteration|batch) ?time|time(?: per (?:iteration|step|iter))?|dt|secs? per step",
    "step": r"step|iteration|iter|it|update",
    "ram_percent": r"percent|(?:ram|host mem\w*|cpu mem\w*)(?: used| usage| pct)?",
    "swap_gib": r"swap(?: used)?",
    "gpu_gib": r"mem ?alloc\w*|ma|alloc(?:ated)?|(?:gpu |cuda )?mem(?:ory)?(?: used| usage| active)?|vram|reserved",
}
"""Our name for a metric, and how the words before its number end. The first that fits is taken."""
NON_FINITE_ANCHORS = (
    *(
        before + word
        for before in (": ", "=", ": '", "loss ", "norm ")
        for word in ("nan", "inf,", "inf'", "inf ", "inf\n")
    ),
    'loss": null',
    'loss":null',
)
"""Not the bare words: every line of Megatron counts "nan iterations"."""
_MOST_SAMPLES = 3000
_KEPT_AROUND = 300
_WIDTH = 1200
_NAME = re.compile(
    r"(?:^| )(?:"
    + "|".join(f"(?P<{name}>{words})" for name, words in NAMES.items())
    + r")(?: (?P<unit>ms|s|sec|[gm]i?b))?$"
)
_NUMBER = re.compile(
    r"(?=[-\dni])(?<![\w.])(?<!\d[-:,])(-?\d{1,20}(?:\.\d{0,30})?(?:e[-+]?\d{1,3})?|nan\b|-?inf(?:inity)?\b)"
    r"(?: ?/ ?(\d{1,12}(?:\.\d{1,9})?))? ?(%|ms\b|s/it|s/step|it/s|s\b|[gm]i?b\b|g\b)?"
)
_HINT = re.compile(r"loss|step|iter|time|mem|norm|it/s|s/it|ram\b|swap|alloc|epoch|batches|loader|gather|comm")
_BAR = re.compile(r"(?:^ *|epoch[^|]{0,20}|train[^|]{0,20}|steps?: *)\d{1,3}%\|[^|]{0,200}\| *(\d{1,12})/(\d{1,12})")
_COUNTER = re.compile(r"(?<![\w/])batch:? \[?(\d{1,12})\b(?!\.\d)|(?<![\w./])(\d{1,12}) ?/ ?\d{1,12}\]")
_COMM_ROW = re.compile(r" *(?:\w{1,40} +)?[\d.]{1,12} ?[kmg]?b +\d{1,12} +(\d{1,12}\.\d{1,9}) ")
_COMM_CALL = re.compile(r"time \(ms\): (\d{1,12}\.\d{1,9})")
_PROFILER_SHARE = re.compile(r"\| {0,40}(\d{1,3}\.\d{1,9}) {0,40}\|$")
_STEPS_OF_AN_EPOCH = re.compile(r": \d{1,12} (?:steps|iterations)")
_CELL_BORDER = re.compile(r"[|,│]| {2,}")
_ROW = re.compile(r"(?:[-+\d.e|,│:/% ]|nan|inf|no log)+")
_MOST_COLUMNS = 24
_NULL = re.compile(r'(loss": ?)null')
"""JSON has no NaN, so strict writers put null."""
_NOT_OF_TRAINING = re.compile(r'(?:val|test)\w{0,20}[_/]\w{1,30}": ?[-\d]|loss": ?[-\d]')
"""Null also fills the columns that a row has no value for."""
_NOT_WORDS = re.compile(r"[^a-z]+")
_SCALES = {"ms": 1e-3, "mb": 1 / 1024, "mib": 1 / 1024}


@lru_cache(maxsize=4096)
def _name_of(words: str) -> tuple[str, str | None] | None:
    match = _NAME.search(_NOT_WORDS.sub(" ", words.replace("tensor(", "")).strip())
    name = match and next(name for name in NAMES if match[name])
    return (name, match["unit"]) if match and name and name != "other" else None


def _bounded(value: float) -> float:
    """Beyond any type that is trained in, and it would overflow a sum."""
    return math.inf if abs(value) > 1e100 else value


def _values(text: str) -> dict[str, float]:
    values: dict[str, float] = {}
    in_ms, start = "time (ms) |" in text, 0
    for match in _NUMBER.finditer(text):
        words, start = text[max(start, match.start() - 48) : match.start()], match.end()
        value, unit = _bounded(float(match[1])), match[3]
        if unit in ("s/it", "s/step", "it/s"):
            values.setdefault("step_seconds", 1 / value if unit == "it/s" and value else value)
        elif text.startswith("batches", match.end()) or _STEPS_OF_AN_EPOCH.fullmatch(text, max(0, match.start() - 2)):
            values.setdefault("batches", value)
        elif named := _name_of(words):
            name, unit = named[0], unit or named[1] or ("ms" if in_ms else None)
            if name == "step" and unit in ("ms", "s"):
                name = "optimizer_seconds" if in_ms or "backward_seconds" in values else "step_seconds"
            if name == "gpu_gib" and unit == "%" and not re.search("gpu|cuda|vram", words):
                name = "ram_percent"
            if name == "ram_percent" and unit != "%" and not re.search("percent|pct", words):
                if not match[2] or not float(match[2]):
                    continue
                value, unit = 100 * value / float(match[2]), "%"
            if unit == "%" and name in ("data_seconds", "comm_seconds"):
                values.setdefault(name.replace("seconds", "share"), value / 100)
            elif unit != "%" or name == "ram_percent":
                values.setdefault(name, value * _SCALES.get(unit or "", 1))
    if "total_loss" in values:
        values.setdefault("loss", values.pop("total_loss"))
    return values


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in _CELL_BORDER.split(row) if cell.strip()]


class MetricParser:
    """Parses the lines of one file. The Trainer prints no step with its metrics, so its bar gives that."""

    def __init__(self) -> None:
        self._before: Sample | None = None
        self._drawn_before: int | None = None
        """The step of the bar just before the newest loss."""
        self._bar_total = 0
        self._step: int | None = None
        self._comm_seconds = 0.0
        self._columns: list[str] = []
        self._is_spaced = False
        """Whether only single spaces part the cells."""

    def parse(self, line: Line) -> Sample | None:
        text = self._with_names(line.text[:_WIDTH].lower())
        if total := self._add_collectives(text):
            return Sample(line, self._step, {"comm_total_seconds": total})
        if match := "train_dataloader_next" in text and _PROFILER_SHARE.search(text):
            return Sample(line, None, {"data_share": float(match[1]) / 100})
        # The Trainer's summary has a mean loss, and the dots are those of a config's echo.
        if not _HINT.search(text) or "train_runtime" in text or " ...." in text:
            return None
        values = _values(text if "null" not in text or _NOT_OF_TRAINING.search(text) else _NULL.sub(r"\1nan", text))
        if "loss" in values and "step" not in values and (counter := _COUNTER.search(text, 0, 120)):
            values["step"] = int(counter[1] or counter[2])
        if "%|" in text:
            self._follow_bar(text, values)
        step = values.pop("step", math.nan)
        if not values:
            return None
        if math.isfinite(step) or "loss" in values:
            self._step = int(step) if math.isfinite(step) else None
        sample = Sample(line._replace(text=shorten(line.text, 300)), self._step, values)
        self._number_from_bar(sample)
        return sample

    def _with_names(self, text: str) -> str:
        """A row of a table, as a notebook or a post has it, takes the names of its columns."""
        if self._columns and _ROW.fullmatch(text):
            cells = text.split() if self._is_spaced else _cells(text)
            if len(cells) == len(self._columns):
                return "; ".join(f"{name} {cell}" for name, cell in zip(self._columns, cells, strict=True))
        elif "loss" in text and len(text) < 300 and not _NUMBER.search(text):
            names = _cells(text)
            if is_spaced := len(names) == 1:
                names = re.findall(r"(?:training |validation )?\S+", text)
            if 1 < len(names) <= _MOST_COLUMNS and names[0] in ("step", "epoch", "iter", "iteration", "global_step"):
                self._columns, self._is_spaced = names, is_spaced
        return text

    def _number_from_bar(self, sample: Sample) -> None:
        """tqdm draws its bar again after each line that is written through it. The bar before may be stale.

        A filter or a viewer may have dropped the bar that was drawn again, and the next is then of a later step.
        Logging intervals are round, so a round step before the loss wins over another after it.
        """
        before, self._before = self._before, sample
        if "loss" in sample.values:
            is_next = before and "progress" in before.values and sample.line.order == before.line.order + 1
            self._drawn_before = before.step if before and is_next else None
        if before and before.step is None and "progress" in sample.values and "loss" in before.values:
            is_redrawn = sample.line.order == before.line.order + 1 and "loss" not in sample.values
            before.step = sample.step if is_redrawn and sample.step else None
            if before.step and before.step % 5 and self._drawn_before and not self._drawn_before % 5:
                before.step = self._drawn_before

    def _add_collectives(self, text: str) -> float | None:
        """The running total of DeepSpeed's comms logger, from its summary table or its line for each call."""
        if "comm. op  " in text:
            self._comm_seconds = 1e-9
        elif match := (self._comm_seconds and _COMM_ROW.match(text)) or (
            "comm op: " in text and _COMM_CALL.search(text)
        ):
            self._comm_seconds += float(match[1]) / 1000
            return self._comm_seconds
        return None

    def _follow_bar(self, text: str, values: dict[str, float]) -> None:
        bar = _BAR.search(text, 0, 400)
        # An evaluation's bar is shorter than that of the training around it.
        if bar and (int(bar[2]) >= self._bar_total or "loss" in values):
            self._bar_total = int(bar[2])
            values["progress"] = int(bar[1]) / max(1, int(bar[2]))
            values.setdefault("step", int(bar[1]))
        else:
            values.pop("step_seconds", None)


def from_record(line: Line, record: Mapping[str, object]) -> Sample | None:
    """An entry of `log_history` in `trainer_state.json`."""
    values = {}
    for name in ("loss", "grad_norm", "learning_rate", "epoch"):
        try:
            values[name] = _bounded(float(str(record[name])))
        except (KeyError, ValueError):
            continue
    step = record.get("step")
    return (
        Sample(line, step if isinstance(step, int) and abs(step) < 1e15 else None, values) if "loss" in values else None
    )


def add_sample(series: dict[str, list[Sample]], sample: Sample) -> None:
    for name in sample.values:
        samples = series.setdefault(name, [])
        samples.append(sample)
        if len(samples) > _MOST_SAMPLES:
            samples[:] = _thinned(samples, name)


def _thinned(samples: list[Sample], name: str) -> list[Sample]:
    """Keep both ends and the first non-finite value's surroundings, and an even spread of the rest."""
    first_bad = next((index for index, sample in enumerate(samples) if not math.isfinite(sample.values[name])), 0)
    spacing = (samples[-1].line.order - samples[0].line.order) / (_MOST_SAMPLES // 4)
    kept: list[Sample] = []
    for index, sample in enumerate(samples):
        is_near = min(index, len(samples) - index, abs(index - first_bad)) < _KEPT_AROUND
        if is_near or sample.line.order - kept[-1].line.order >= spacing:
            kept.append(sample)
    return kept
