"""Applies the rules by which Transformers converts a model's saved weights to the live ones, and back.

Loading applies every renaming that matches a name, in order, and then at most one rule that rearranges tensors. Saving
does the opposite. `tools/conversions.py` writes the rules, and `conversions.py` chooses those of a model.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from shardmend.tensors import views
from shardmend.tensors.chunks import Shape
from shardmend.tensors.views import View

_INVERSE_KINDS = {"stack": "unstack", "unstack": "stack", "concatenate": "split", "split": "concatenate"}
_INVERSE_KINDS |= {"stack in groups": "unstack groups"}
_KINDS = {*_INVERSE_KINDS, *_INVERSE_KINDS.values(), "transpose", "permute"}
_NOT_A_VIEW = "Transformers converts it with {}, which does more than move values"

_Operands = list[list[View]]
"""The tensors for each pattern of a rule. Only a pattern with an index, such as an expert's, has more than one."""


class Operation(NamedTuple):
    """One step of a rule that rearranges tensors."""

    kind: str
    axis: int = 0
    other_axis: int = 0
    inverse: bool = False
    count_key: str | None = None
    """The config's key for the number of parts of a split, or of groups of a permutation."""
    config_key: str | None = None
    """The sub-config that has `count_key`."""
    skipped: Sequence[int] = ()
    """The positions of the operands that a permutation leaves alone."""
    needs_shapes: bool = False
    """True if only the live shapes give the sizes of a split, or say whether to transpose."""

    def inverted(self) -> "Operation":
        """Return the operation that undoes this one."""
        return self._replace(kind=_INVERSE_KINDS.get(self.kind, self.kind), inverse=not self.inverse)


class _Match(NamedTuple):
    targets: tuple[str, ...]
    """The names that the rule makes of the name. `*` stands for an index."""
    pattern: int
    number: int
    """The index in the name, if the pattern has one."""


@dataclass(frozen=True)
class ConversionRule:
    """One rule, in one direction."""

    patterns: tuple[re.Pattern[str], ...]
    replacements: tuple[str, ...]
    scopes: tuple[str, ...]
    """The rule applies to what follows the first of these prefixes that a name has."""
    operations: tuple[Operation, ...] = ()
    is_optional: bool = False
    """True if only some saved models have the form that the rule loads, so that saving does not undo it."""
    is_pairwise: bool = False
    """True if each pattern has its own replacement."""
    offset: int = 0
    """What to add to the number that a pattern captures."""

    @classmethod
    def parse(cls, entry: Mapping[str, Any], scopes: tuple[str, ...], *, saving: bool) -> "ConversionRule":
        """Return one direction of an entry of the table."""
        patterns, replacements = entry["save" if saving else "load"]
        operations = tuple(Operation(**fields) for fields in entry.get("operations", ()))
        rule = cls(tuple(map(re.compile, patterns)), tuple(replacements), scopes, operations)
        rule = replace(rule, **{key: entry[key] for key in ("is_optional", "is_pairwise", "offset") if key in entry})
        if saving:
            return replace(rule, operations=tuple(each.inverted() for each in operations[::-1]), offset=-rule.offset)
        return rule

    def match(self, name: str) -> _Match | None:
        """Return what the rule makes of a name. Of several patterns, the first and longest match wins."""
        for scope in self.scopes:
            if name.startswith(scope):
                break
        else:
            return None
        rest = name.removeprefix(scope)
        found = [(match, index) for index, pattern in enumerate(self.patterns) if (match := pattern.search(rest))]
        if not found:
            return None
        match, index = min(found, key=lambda pair: (pair[0].start(), -pair[0].end()))
        captured = (match[1] or "") if match.re.groups else ""
        if self.offset:
            captured = str(int(captured) + self.offset)
        replacements = [self.replacements[index]] if self.is_pairwise else self.replacements
        targets = tuple(scope + rest.replace(match[0], each.replace(r"\1", captured), 1) for each in replacements)
        return _Match(targets, index, int(match.groupdict().get("index", 0)))


class Converted(NamedTuple):
    """The result of applying rules to a model."""

    views: dict[str, View]
    failures: dict[str, str]
    """The reason for each tensor that could not be rearranged. `views` has it unchanged."""


@dataclass(frozen=True)
class RuleSet:
    """All the rules of a model in one direction, in the order in which they apply."""

    renamings: tuple[ConversionRule, ...]
    rearrangements: tuple[ConversionRule, ...]
    saving: bool
    modules: frozenset[str]
    """For loading, the live model's outer modules. As in Transformers, no rule renames a tensor out of the model."""
    body: str = ""
    """For loading, the prefix that the body has in a model with a head. Rules may add it where the model lacks it."""

    @classmethod
    def of(
        cls, rules: list[ConversionRule], modules: frozenset[str] = frozenset(), body: str = "", *, saving: bool = False
    ) -> "RuleSet":
        """Return the set of these rules."""
        renamings = tuple(rule for rule in rules if not rule.operations)
        return cls(renamings, tuple(rule for rule in rules if rule.operations), saving, modules, body)

    def only_optional(self) -> "RuleSet":
        """Return the rules that also apply to live names, since older releases had other live names."""
        renamings = tuple(rule for rule in self.renamings if rule.is_optional)
        transposes = [rule for rule in self.rearrangements if rule.operations[0].kind == "transpose"]
        in_place = tuple(rule for rule in transposes if rule.operations[0].needs_shapes)
        return replace(self, renamings=renamings, rearrangements=in_place)

    def convert_name(self, name: str) -> list[str]:
        """Return the names of the tensors that a tensor goes into, with the index 0 where they are numbered."""
        renamed = name if self.saving else self._rename(name)
        _, match = self._find_rearrangement(renamed)
        names = [target.replace("*", "0") for target in match.targets] if match else [renamed]
        return [self._rename(each) if self.saving else self._without_added_body(name, each) for each in names]

    def find_inexpressible(self, name: str) -> str | None:
        """Return the reason if the rule for a tensor computes new values, which no view can."""
        index, match = self._find_rearrangement(name if self.saving else self._rename(name))
        operations = self.rearrangements[index].operations if match else ()
        return next((_NOT_A_VIEW.format(each.kind) for each in operations if each.kind not in _KINDS), None)

    def convert(
        self, tensors: Mapping[str, View], config: Mapping[str, Any], live_shapes: Mapping[str, Shape]
    ) -> Converted:
        """Convert a model. `live_shapes` serve the few rules that depend on them, and may be empty."""
        groups: dict[tuple[int, tuple[str, ...]], dict[tuple[int, int], str]] = defaultdict(dict)
        for position, name in enumerate(tensors):
            renamed = name if self.saving else self._rename(name)
            rule_index, match = self._find_rearrangement(renamed)
            if match:
                match = match._replace(targets=tuple(self._without_added_body(name, each) for each in match.targets))
            renamed = self._without_added_body(name, renamed)
            if match is None and name in live_shapes and renamed not in live_shapes:
                renamed = name
            elif (
                renamed not in live_shapes
                and renamed.removeprefix(self.body) in live_shapes
                and not name.startswith(self.body)
            ):
                renamed = renamed.removeprefix(self.body)
            if match is None or groups[rule_index, match.targets].setdefault(match[1:], name) != name:
                groups[-1 - position, (renamed,)][0, 0] = name
        result = Converted({}, {})
        for (rule_index, targets), members in groups.items():
            names = list(members.values())
            try:
                outputs = {targets[0]: tensors[names[0]]}
                if rule_index >= 0:
                    rule, shapes = self.rearrangements[rule_index], [live_shapes.get(each) for each in targets]
                    operands = _collect_operands(rule, members, tensors)
                    for operation in rule.operations:
                        operands = _apply(operation, operands, config, shapes)
                    outputs = dict(_name_outputs(targets, operands))
                if self.saving:
                    outputs = {self._rename(name): view for name, view in outputs.items()}
                if taken := [name for name in outputs if name in result.views]:
                    raise ValueError(f"another tensor becomes {taken[0]} too")
            except ValueError as error:
                result.failures.update(dict.fromkeys(names, str(error)))
                outputs = {name: tensors[name] for name in names}
            result.views.update(outputs)
        return result

    def _rename(self, name: str) -> str:
        renamed = name
        for rule in self.renamings:
            if match := rule.match(renamed):
                # An optional rule updates old names, so it moves nothing out of a module that the model has today.
                module = outer_module(renamed) if rule.is_optional else None
                if module not in self.modules or outer_module(match.targets[0]) == module:
                    renamed = match.targets[0]
        if renamed == name or outer_module(name) not in self.modules:
            return renamed
        return renamed if outer_module(self._without_added_body(name, renamed)) in self.modules else name

    def _without_added_body(self, name: str, renamed: str) -> str:
        """Remove the body's prefix where a rule added it and the model has the tensor without it."""
        if name.startswith(self.body) or not renamed.startswith(self.body) or outer_module(renamed) in self.modules:
            return renamed
        stripped = renamed.removeprefix(self.body)
        return stripped if outer_module(stripped) in self.modules else renamed

    def _find_rearrangement(self, name: str) -> tuple[int, _Match | None]:
        for index, rule in enumerate(self.rearrangements):
            if match := rule.match(name):
                return index, match
        return -1, None


def outer_module(name: str) -> str:
    """Return the first two parts of a name, with 0 for any number."""
    return re.sub(r"\d+", "0", ".".join(name.split(".")[:2]))


def _collect_operands(
    rule: ConversionRule, members: Mapping[tuple[int, int], str], tensors: Mapping[str, View]
) -> _Operands:
    """Return the tensors that a rule needs. `members` are their names, by pattern and index."""
    count = max(number for _, number in members) + 1
    if len(members) != count * len(rule.patterns):
        raise ValueError("some of the tensors that it is joined with are missing")
    return [[tensors[members[pattern, number]] for number in range(count)] for pattern in range(len(rule.patterns))]


def _name_outputs(targets: Sequence[str], operands: _Operands) -> Iterator[tuple[str, View]]:
    for target, operand in zip(targets, operands, strict=True):
        for number, view in enumerate(operand):
            yield target.replace("*", str(number)), view


def _apply(
    operation: Operation, operands: _Operands, config: Mapping[str, Any], live_shapes: Sequence[Shape | None]
) -> _Operands:
    """Apply one operation. `live_shapes` has an entry for each of the rule's targets."""
    axis, first = operation.axis, operands[0][0]
    match operation.kind:
        case "stack":
            return [[views.stack(operand, axis)] for operand in operands]
        case "unstack":
            return [views.unstack(operand[0], axis) for operand in operands]
        case "concatenate":
            return [[views.concatenate([view for operand in operands for view in operand], axis)]]
        case "split" if operation.needs_shapes:
            sizes = [shape[axis] for shape in live_shapes if shape]
            if len(sizes) < len(live_shapes):
                raise ValueError("the sizes of its parts are unknown")
            return [[part] for part in views.split(first, sizes, axis)]
        case "split" if operation.count_key:
            return [_split_evenly(first, _count(operation, config), axis)]
        case "split":
            return [[part] for part in _split_evenly(first, len(live_shapes), axis)]
        case "stack in groups":  # each target gets an equal share of every operand's experts
            share = len(operands[0]) // len(live_shapes)
            if not share or len(operands[0]) % len(live_shapes):
                raise ValueError(f"{len(operands[0])} experts do not make {len(live_shapes)} equal groups")
            groups = [slice(start, start + share) for start in range(0, len(operands[0]), share)]
            return [[views.concatenate([views.stack(each[group]) for each in operands], axis)] for group in groups]
        case "unstack groups":
            parts = [_split_evenly(operand[0], len(live_shapes), axis) for operand in operands]
            return [[view for part in column for view in views.unstack(part)] for column in zip(*parts, strict=True)]
        case "transpose" if operation.needs_shapes and live_shapes[0] in (None, first.shape):
            return operands
        case "transpose":
            return [[views.transpose(first, axis, operation.other_axis)]]
        case "permute":
            count = _count(operation, config) if operation.count_key else 1
            permute = partial(views.permute_rows, groups=count, axis=axis, inverse=operation.inverse)
            return [[view if index in operation.skipped else permute(view)] for index, (view,) in enumerate(operands)]
    raise ValueError(_NOT_A_VIEW.format(operation.kind))


def _split_evenly(view: View, count: int, axis: int) -> list[View]:
    """Split as `torch.chunk` does, which makes the last part the smallest."""
    size = views.axis_size(view, axis)
    if not 0 < count <= size:
        raise ValueError(f"a tensor of shape {list(view.shape)} cannot be cut into {count} parts")
    part = -(-size // count)
    return views.split(view, [*[part] * (count - 1), size - part * (count - 1)], axis)


def _count(operation: Operation, config: Mapping[str, Any]) -> int:
    section = config.get(operation.config_key or "text_config")
    count = (section if isinstance(section, dict) else config).get(str(operation.count_key))
    if not isinstance(count, int):
        raise ValueError(f"the config does not give {operation.count_key}")
    return count
