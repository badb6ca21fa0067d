"""Reads and writes manifests as kubectl does, and keeps each document's text and line numbers.

The text lets a document pass through unchanged, and the line numbers go into warnings. `Loader` and `dump` adjust
PyYAML where it would read or write a value differently from kubectl.
"""

import contextlib
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from rtj.convert.yaml_limits import SafeLoader, TooLargeError, YamlSizeLimit

_TAG = "tag:yaml.org,2002:"
_LISTS_OF_TEXT = ("command", "args")
_MAPS_OF_TEXT = ("labels", "annotations", "nodeSelector", "matchLabels")
_NOT_A_STRING_TO_KUBECTL = re.compile(r"[yYnN]|[-+]?(0[oOxXbB][\da-fA-F_]+|\.?\d[\d_.]*([eE][-+]?\d+)?)")
_RARE_LINE_BREAK = re.compile(r"[\x85\u2028\u2029]")
_SEPARATOR = re.compile(r"^---(?=\s|\Z)", re.MULTILINE)
_DIRECTIVE_OR_END = re.compile(r"^(%(YAML|TAG) .*|\.\.\.[ \t]*)$", re.MULTILINE)
_TEMPLATE_ACTION = re.compile(r"^[^#\n\"']*(\{\{|\{%)", re.MULTILINE)
_JSON_OPENING = re.compile(r"\s*[{\[]")
_SURROGATE_PAIR = re.compile(r"\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}", re.IGNORECASE)
_ADVICE_BY_MISTAKE = {
    re.compile(r" *\t"): "indent with spaces, not tabs",
    re.compile(r" *```"): "remove the lines with Markdown's ```",
    re.compile(r" *(//|/\*)"): "remove the comment, or begin it with #",
    re.compile(r" *([\w\"./-]+:|-)?\u00a0"): "replace the no-break spaces with plain ones",
}
_LEADING_COMMENTS = re.compile(r"([ \t]*(#.*)?\n)*")

FieldPath = tuple[str | int, ...]


class Loader(SafeLoader):
    """Loads YAML as kubectl would."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Drop null fields, and keep the spelling of values that Kubernetes accepts only as strings."""
        if not isinstance(node, yaml.MappingNode):  # another node with a mapping's tag
            return super().construct_mapping(node, deep)
        self.flatten_mapping(node)
        node.value = [(_as_text(key), _with_text(key.value, value)) for key, value in node.value]
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def _with_text(key: object, node: yaml.Node) -> yaml.Node:
    if key in _LISTS_OF_TEXT and isinstance(node, yaml.SequenceNode):
        node.value = [_as_text(item) for item in node.value]
    elif key in _MAPS_OF_TEXT and isinstance(node, yaml.MappingNode):
        node.value = [(name, _as_text(value)) for name, value in node.value]
    elif key == "env" and isinstance(node, yaml.SequenceNode):
        for item in node.value:
            if isinstance(item, yaml.MappingNode):
                item.value = [(name, _as_text(value)) for name, value in item.value]
    return node


def _as_text(node: yaml.Node) -> yaml.Node:
    if not isinstance(node, yaml.ScalarNode) or node.tag in (f"{_TAG}null", f"{_TAG}merge"):
        return node
    return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)


def _as_spelled(loader: Loader, node: yaml.ScalarNode) -> object:
    return loader.construct_scalar(node)


def _construct_number(loader: Loader, node: yaml.ScalarNode) -> object:
    if ":" in node.value:  # `1:4` is a range of nodes, not 64
        return node.value
    return loader.construct_yaml_int(node) if node.tag == f"{_TAG}int" else loader.construct_yaml_float(node)


Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"^0o[0-7]+$"), ["0"])
Loader.add_constructor(f"{_TAG}int", _construct_number)
Loader.add_constructor(f"{_TAG}float", _construct_number)
Loader.add_constructor(f"{_TAG}timestamp", _as_spelled)
Loader.add_constructor(f"{_TAG}value", _as_spelled)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def analyze_scalar(self, scalar: str) -> yaml.emitter.ScalarAnalysis:
        """A script with a tab or a space at a line's end would otherwise become one long quoted line."""
        analysis = super().analyze_scalar(scalar)
        if "\n" in scalar and not scalar.lstrip("\n").startswith("\t"):  # that tab would be taken for indentation
            analysis.allow_block = super().analyze_scalar(re.sub(r"[\t ]", "_", scalar)).allow_block
        return analysis


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    needs_quotes = _NOT_A_STRING_TO_KUBECTL.fullmatch(text) or _RARE_LINE_BREAK.search(text)
    style = '"' if needs_quotes else "|" if "\n" in text else None
    return dumper.represent_scalar(f"{_TAG}str", text, style)


def _represent_list(dumper: _Dumper, items: list[object]) -> yaml.Node:
    return dumper.represent_sequence(f"{_TAG}seq", items, flow_style=all(isinstance(item, int) for item in items))


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)


def dump(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)


class BadManifestError(Exception):
    """The message is one sentence, for whoever wrote the file."""


@dataclass(frozen=True)
class Source:
    """An input file's name and content."""

    name: str
    text: str


@dataclass(frozen=True, eq=False)
class Document:
    """One YAML or JSON document: its text, its parsed `node` with positions, and its `value`."""

    file: str
    first_line: int
    text: str
    node: yaml.Node | None
    value: Any
    repeated_keys: Sequence[tuple[int, str]] = ()

    def field(self, *path: str) -> str:
        """Return the string at `path`, or an empty string."""
        value = self.value
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else ""

    @property
    def title(self) -> str:
        name = self.field("metadata", "name") or self.field("metadata", "generateName")
        title = " ".join(f"{self.field('kind')} {name}".split())
        return yaml.reader.Reader.NON_PRINTABLE.sub("?", title)  # it goes into messages and a comment

    @property
    def leading_comments(self) -> str:
        match = _LEADING_COMMENTS.match(self.text)
        return match[0].lstrip() if match else ""

    def line_of(self, path: FieldPath) -> int:
        """Return the line of a field, or of its nearest parent that exists."""
        node, line = self.node, self.node.start_mark.line if self.node else 0
        for step in path:
            if not (found := _child(node, step)):
                break
            line, node = found[0].start_mark.line, found[1]
        return self.first_line + line

    def line_with(self, words: str) -> int | None:
        return next((self.first_line + line for line in _lines_with(self.node, words)), None)

    def items(self) -> list["Document"]:
        """Return the members of a list such as `kubectl get` prints. Any other document is its own only member."""
        is_wrapped = self.field("kind").endswith("List") and isinstance(self.value.get("items"), list)
        found = _child(self.node, "items") if is_wrapped else None
        node, values = (found[1], self.value["items"]) if found else (self.node, self.value)
        if not isinstance(node, yaml.SequenceNode) or not isinstance(values, list):
            return [self]
        lines = self.text.split("\n")
        return [self._member(each, value, lines) for each, value in zip(node.value, values, strict=True)]

    def _member(self, node: yaml.Node, value: Any, all_lines: list[str]) -> "Document":
        start, end = node.start_mark, node.end_mark
        lines = all_lines[start.line : end.line + 1] or [""]
        if len(lines) > end.line - start.line:
            lines[-1] = lines[-1][: end.column]
        lines[0] = " " * start.column + lines[0][start.column :]
        text = textwrap.dedent("\n".join(lines)).rstrip(" ").removesuffix("\n") + "\n"
        try:
            is_whole = yaml.load(text, Loader) == value
        except yaml.YAMLError:  # it refers to an anchor in another member
            is_whole = False
        if isinstance(value, dict) and (kind := self.field("kind").removesuffix("List")) and "kind" not in value:
            value, is_whole = {"apiVersion": self.field("apiVersion"), "kind": kind, **value}, False
        repeated = [each for each in self.repeated_keys if start.line <= each[0] - self.first_line <= end.line]
        return replace(self, text=text if is_whole else dump(value), node=node, value=value, repeated_keys=repeated)


def read(source: Source) -> list[Document]:
    """Split a file into documents and parse them. Raises BadManifestError."""
    text = re.sub(r"\r\n?", "\n", source.text.removeprefix("\ufeff"))
    pieces = _split_json(text) or _SEPARATOR.split(_DIRECTIVE_OR_END.sub("", text))
    texts, line, size_limit = [], 1, YamlSizeLimit()
    for piece in pieces:
        body = re.sub(r"\A([ \t]*\n)+|\A[ \t]+(?=#)", "", piece)
        if body.strip():
            texts.append((line + piece.count("\n") - body.count("\n"), body))
            with _as_manifest_error(source.name, *texts[-1]):
                size_limit.add(body)
        line += piece.count("\n")
    return [_parse(source.name, *each) for each in texts]


def join(texts: Sequence[str]) -> str:
    text = "---\n".join(each.removesuffix("\n") + "\n" for each in texts)
    # kubectl would take the whole stream for JSON.
    return f"---\n{text}" if len(texts) > 1 and text.lstrip().startswith("{") else text


def _split_json(text: str) -> list[str] | None:
    """Split JSON documents, which follow each other with no separator. Return None if `text` is not JSON."""
    pieces, start, decoder = [], 0, json.JSONDecoder()
    while opening := _JSON_OPENING.match(text, start):
        try:
            _, end = decoder.raw_decode(text, opening.end() - 1)
        except (ValueError, RecursionError):
            return None
        pieces.append(_SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text[start:end]))  # not in YAML
        start = end
    return None if text[start:].strip() else pieces


def _parse(file: str, first_line: int, text: str) -> Document:
    with _as_manifest_error(file, first_line, text):
        loader = Loader(text)
        node = loader.get_single_node()
        repeated = [(first_line + key.start_mark.line, key.value) for key in _repeated_keys(node)]
        return Document(file, first_line, text, node, node and loader.construct_document(node), repeated)


@contextlib.contextmanager
def _as_manifest_error(file: str, first_line: int, text: str) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        raise BadManifestError(f"{file}:{first_line + error.line}: {error}.") from None
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        line, problem = _explain(error, text)
        raise BadManifestError(f"{file}:{first_line + line}: {problem}.") from None


def _explain(error: Exception, text: str) -> tuple[int, str]:
    """Return the line of a parsing error, and what to tell the user."""
    last_line = text.rstrip().count("\n")
    mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
    line = min(mark.line, last_line) if mark else 0
    if (action := _TEMPLATE_ACTION.search(text)) and (start := text.count("\n", 0, action.end())) <= line:
        return start, "this is a template, not YAML yet: render it first, as in `helm template CHART | rtj convert -`"
    if isinstance(error, yaml.reader.ReaderError):
        return text.encode()[: error.position].count(b"\n"), "this is not YAML: remove the control character"
    lines = text.split("\n")
    for near in (line, max(line - 1, 0), 0):  # the parser may notice a mistake only further down
        for mistake, advice in _ADVICE_BY_MISTAKE.items():
            if mistake.match(lines[near]):
                return near, f"this is not YAML: {advice}"
    if isinstance(error, yaml.MarkedYAMLError):
        began = error.context_mark
        if began and error.context and "scanning" in error.context:  # an unclosed quote is noticed far below
            line = began.line
        return line, f"this is not YAML: {' '.join(filter(None, (error.problem, error.context)))}"
    return 0, f"this document is not YAML: {error}"


def _child(node: yaml.Node | None, step: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    """Return the YAML node at which a field begins, and the node of its value."""
    if isinstance(node, yaml.MappingNode):
        return next(((key, value) for key, value in reversed(node.value) if key.value == step), None)
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
        return node.value[step], node.value[step]
    return None


def _nodes(node: yaml.Node | None) -> Iterator[yaml.Node]:
    if node is None:
        return
    yield node
    if not isinstance(node, yaml.ScalarNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _nodes(child)


def _repeated_keys(root: yaml.Node | None) -> Iterator[yaml.Node]:
    for node in dict.fromkeys(_nodes(root)):
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
            last = {key.value: key for key in keys}
            yield from (key for key in keys if last[key.value] is not key)


def _lines_with(root: yaml.Node | None, words: str) -> Iterator[int]:
    for node in _nodes(root):
        # The annotation of `kubectl apply` repeats the whole job, in JSON.
        if isinstance(node, yaml.ScalarNode) and words in node.value and not node.value.startswith('{"'):
            within = 1 + node.value.partition(words)[0].count("\n") if node.style == "|" else 0
            yield node.start_mark.line + within
