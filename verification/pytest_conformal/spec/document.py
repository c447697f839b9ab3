"""Parses YAML into dicts, lists and strings, with the line number of every key.

Scalars remain strings, because YAML's implicit typing corrupts values: `no` becomes false, `1e-3`
a string and the hash `0123456` the integer 42798. The schema converts each scalar instead.
"""

from dataclasses import dataclass
from pathlib import Path

import yaml

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUE_COUNT = 50_000

type KeyPath = tuple[str | int, ...]
_TAG_PREFIX = "tag:yaml.org,2002:"


@dataclass(frozen=True)
class Document:
    path: Path
    content: bytes
    data: object
    lines: dict[KeyPath, int]

    def get_line(self, key: KeyPath) -> int:
        """Return the line of `key`, or of its nearest ancestor in the document."""
        return self.lines.get(key[: self.get_prefix_length(key)], 1)

    def get_prefix_length(self, key: KeyPath) -> int:
        """Return the length of the longest prefix of `key` in the document."""
        return next((length for length in range(len(key), 0, -1) if key[:length] in self.lines), 0)


def make_located_error(path: Path, line: int, problem: str, *, code: str) -> InputError:
    return InputError(f"{format_path(path)}:{line}: {problem}", code=code)


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        problem = f"cannot read the spec: {error.strerror}. Check its path and permissions."
        raise make_located_error(path, 1, problem, code="spec-unreadable") from None
    if len(content) > MAX_BYTES:
        problem = f"a spec must be at most {MAX_BYTES // 1024} KiB. Move the data to tables."
        raise make_located_error(path, 1, problem, code="spec-too-large")
    converter = _NodeConverter(path)
    try:
        converter.validate_nesting(content)
        root = yaml.compose(content, Loader=yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _make_syntax_error(path, content, error) from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        problem = f"{error.reason}. Save the spec as UTF-8 text."
        raise make_located_error(path, line, problem, code="spec-invalid-encoding") from None
    if root is None:
        problem = "the spec is empty. Delete it, and run `pytest-conformal init` to generate one."
        raise make_located_error(path, 1, problem, code="spec-empty")
    return Document(path, content, converter.convert_node(root, ()), converter.lines)


def _make_syntax_error(path: Path, content: bytes, error: yaml.MarkedYAMLError) -> InputError:
    reason = " ".join(filter(None, [error.problem, error.context]))
    hint = "Check the brackets, quotes and indentation (spaces, never tabs)."
    if "flow" in reason:
        hint += " Inside { } or [ ], quote strings with brackets or commas, such as case ids."
    if "\N{NO-BREAK SPACE}".encode() in content:
        hint += " The file has no-break spaces, which are not whitespace in YAML: replace them."
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = f"invalid YAML: {reason}. {hint}"
    # Recent versions of libyaml have a nesting limit, which their scanner can reach first.
    code = "spec-too-deep" if "maximum nesting" in reason else "spec-invalid-yaml"
    return make_located_error(path, line, problem, code=code)


class _NodeConverter:
    """Converts YAML nodes to plain values, within MAX_DEPTH and MAX_VALUE_COUNT."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[KeyPath, int] = {(): 1}
        self.value_count = 0

    def validate_nesting(self, content: bytes) -> None:
        """Call this before `yaml.compose`, which recurses in C and can overflow the stack."""
        depth = 0
        for event in yaml.parse(content, Loader=yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._validate_depth(event.start_mark.line + 1 if event.start_mark else 1, depth)

    def convert_node(self, node: yaml.Node, key: KeyPath) -> object:
        self._count_node(node, len(key))
        self.lines.setdefault(key, _get_line(node))
        if not node.tag.startswith(_TAG_PREFIX):
            problem = f"the tag {node.tag} is not supported. Remove it, or quote the value."
            raise self._make_error(node, problem, code="spec-unsupported-tag")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            entries = self._collect_entries(node, len(key))
            for name, (key_node, _) in entries.items():
                self.lines[*key, name] = _get_line(key_node)
            return {
                name: self.convert_node(value_node, (*key, name))
                for name, (_, value_node) in entries.items()
            }
        return None if node.tag == _TAG_PREFIX + "null" else node.value

    def _collect_entries(
        self, node: yaml.Node, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return the key and value nodes of a mapping by name, with `<<` resolved."""
        if not isinstance(node, yaml.MappingNode):
            problem = "the value of `<<` must be a mapping or a list of mappings."
            raise self._make_error(node, problem, code="spec-invalid-merge")
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        key_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            self._count_node(key_node, depth)
            if not isinstance(key_node, yaml.ScalarNode):
                problem = "a key must be a string, not a list or a mapping."
                raise self._make_error(key_node, problem, code="spec-invalid-key")
            name = key_node.value
            if name in key_lines:
                problem = f"duplicate key '{name}' (line {key_lines[name]}). Remove one of them."
                raise self._make_error(key_node, problem, code="spec-duplicate-key")
            key_lines[name] = _get_line(key_node)
            if key_node.tag != _TAG_PREFIX + "merge":
                entries[name] = (key_node, value_node)
                continue
            is_sequence = isinstance(value_node, yaml.SequenceNode)
            for source in value_node.value if is_sequence else [value_node]:
                self._count_node(source, depth)
                for merged_name, entry in self._collect_entries(source, depth + 1).items():
                    entries.setdefault(merged_name, entry)
        return entries

    def _count_node(self, node: yaml.Node, depth: int) -> None:
        self.value_count += 1
        self._validate_depth(_get_line(node), depth)
        if self.value_count > MAX_VALUE_COUNT:
            problem = (
                f"a spec must have at most {MAX_VALUE_COUNT:,} keys and values after aliases are "
                "expanded. Use fewer aliases, or split the spec."
            )
            raise self._make_error(node, problem, code="spec-too-many-values")

    def _validate_depth(self, line: int, depth: int) -> None:
        if depth > MAX_DEPTH:
            problem = f"the nesting depth must be at most {MAX_DEPTH}. Check for a recursive alias."
            raise make_located_error(self.path, line, problem, code="spec-too-deep")

    def _make_error(self, node: yaml.Node, problem: str, *, code: str) -> InputError:
        return make_located_error(self.path, _get_line(node), problem, code=code)


def _get_line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
