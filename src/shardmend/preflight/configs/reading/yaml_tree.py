"""YAML, read by PyYAML's safe loader as Accelerate does. Aliases are followed within a budget."""

import re

import yaml

from shardmend.findings import configs as rules
from shardmend.preflight.configs.reading.source import Issue, ParseError, SourceFile, too_complex
from shardmend.preflight.configs.reading.tree import MAX_DEPTH, MAX_NODES, MAX_NUMBER, Node, repeated_keys

_MERGE = "tag:yaml.org,2002:merge"


class _Builder:
    def __init__(self, source: SourceFile) -> None:
        self._source, self._left = source, MAX_NODES
        self.loader = yaml.SafeLoader(re.sub("[\udc80-\udcff]", "?", source.text))

    def node(self, found: yaml.Node, path: tuple[str, ...], offset: int, depth: int) -> Node:
        self._left -= 1
        if self._left < 0 or depth > MAX_DEPTH:
            raise too_complex(
                self._source.path, f"it nests too deeply, or has over {MAX_NODES:,} keys with its aliases"
            )
        node = Node(self._source, path, self._source.line_at(offset))
        start, end = found.start_mark.index, found.end_mark.index
        # A value with an anchor is shared with other keys. One of several lines, or a dashed list, may hold comments.
        if offset < start < end and re.fullmatch(r"(?!-\s)[^&!\r\n][^\r\n]*", self._source.text[start:end]):
            node.span = (start, end)
        if found.tag not in self.loader.yaml_constructors:
            self.loader.construct_undefined(found)
        if isinstance(found, yaml.MappingNode):
            node.entries = self._entries(found, path, depth + 1)
        elif isinstance(found, yaml.SequenceNode):
            node.value = [self.node(item, path, offset, depth + 1).value for item in found.value]
        else:
            node.value = self.loader.construct_object(found)
            if isinstance(node.value, int) and abs(node.value) > MAX_NUMBER:
                raise too_complex(self._source.path, f"the number on line {node.line} is too large")
        return node

    def _entries(self, block: yaml.MappingNode, path: tuple[str, ...], depth: int) -> list[Node]:
        own: list[Node] = []
        merged: dict[str, Node] = {}
        for key, value in block.value:
            if key.tag == _MERGE:
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = {entry.key: entry for entry in self.node(other, path, 0, depth)} | merged
            elif isinstance(key, yaml.ScalarNode):
                own.append(self.node(value, (*path, key.value), key.start_mark.index, depth))
            else:
                raise yaml.MarkedYAMLError(problem="a key is a list or a block", problem_mark=key.start_mark)
        overridden = {entry.key for entry in own}
        return [entry for key, entry in merged.items() if key not in overridden] + own


def parse_yaml(source: SourceFile) -> tuple[Node, list[Issue]]:
    try:
        builder = _Builder(source)
        document = builder.loader.get_single_node()
        root = builder.node(document, (), 0, 0) if document else Node(source, (), 1)
    except RecursionError:
        raise too_complex(source.path, "it nests too deeply") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # the last three: a tag that does not fit
        mark = getattr(error, "problem_mark", None)
        line = source.line_at(mark.index if mark else getattr(error, "position", 0))
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise ParseError(source, rules.YAML_SYNTAX, line, f"The file is not YAML: {cause}.") from None
    repeats = repeated_keys(root, rules.DUPLICATE_KEY, "Only this one counts.")
    return root, [*source.encoding_issues(rules.YAML_SYNTAX), *repeats]
