"""Making a copy of a model work out the site of each of its random ops, as the reader does."""

from collections.abc import Iterable
from typing import Any

from onnx import helper, inliner

from ..onnx.draws import label_of, site_within
from ..onnx.functions import graphs_of, local_functions, nodes_within
from .editing import Editor
from .wires import Wire, arange, integer, length_of, scalar_info

_RANDOM = [
    *(f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")),
    "Bernoulli",
    "Multinomial",
]
LABEL = "graph_tuner_label"
_BATCHED_SCAN = 8  # the opset whose Scan has a batch


def is_random(node: Any) -> bool:
    return node.op_type in _RANDOM and node.domain in ("", "ai.onnx")


def draws_within(holders: Iterable[Any]) -> bool:
    return any(is_random(node) for holder in holders for node in nodes_within(holder))


def add_sites(model: Any) -> None:
    """Each random op gets its site as a last input, and the attribute LABEL.

    Functions that draw are inlined, since only a call tells their types and attributes.
    """
    editor = Editor(model, "site")
    functions = local_functions(model) if draws_within(model.functions) else {}
    marker = _Marker(editor, functions)
    with editor.rewriting(model.graph) as nodes:
        marker.add(nodes, integer(editor, 0))
    for function in functions.values():
        site = Wire(editor, editor.new_name())
        function.input.insert(0, site.name)
        with editor.rewriting(function) as nodes:
            marker.add(nodes, site)
        _take_opsets(function, model)
    if functions:
        model.CopyFrom(inliner.inline_local_functions(model))


class _Marker:
    def __init__(self, editor: Editor, functions: dict[tuple[str, str, str], Any]) -> None:
        self.editor = editor
        self.functions = functions

    def add(self, nodes: Iterable[Any], site: Wire) -> None:
        for node in nodes:
            label = label_of(node.output)
            if function := self._function_of(node):
                node.input.insert(0, site_within(site, [label]).name)
                _add_defaults(node, function)
            elif is_random(node):
                node.input.append(site.name)
                node.attribute.append(helper.make_attribute(LABEL, label))
            for body in filter(self._may_draw, graphs_of(node)):
                steps = self._steps(node, body)
                with self.editor.rewriting(body) as inner:
                    self.add(inner, site_within(site, [label, *steps]))
            self.editor.add(node)

    def _function_of(self, node: Any) -> Any:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def _may_draw(self, body: Any) -> bool:
        return any(is_random(node) or self._function_of(node) for node in nodes_within(body))

    def _steps(self, node: Any, body: Any) -> list[Wire]:
        """What counts the runs of a body. A node that has no such count is given one."""
        editor = self.editor
        if node.op_type == "Loop":
            return [Wire(editor, body.input[0].name)]
        if node.op_type == "SequenceMap":
            count = Wire(editor, editor.op("SequenceLength", node.input[0]))
            node.input.append(editor.op("SplitToSequence", arange(count).name, keepdims=0))
            step = Wire(editor, editor.new_name())
            body.input.append(scalar_info(step.name))
            return [step]
        if node.op_type != "Scan":
            return []
        if editor.opset > _BATCHED_SCAN:
            return [self._counting_state(node, body, integer(editor, 0), 1)]
        items = arange(length_of(editor, node.input[-1]))
        item = self._counting_state(node, body, items, 0)
        return [item, self._counting_state(node, body, items * 0, 1)]

    def _counting_state(self, scan: Any, body: Any, first: Wire, increment: int) -> Wire:
        editor = self.editor
        state = Wire(editor, editor.new_name())
        scan.input.insert(int(editor.opset == _BATCHED_SCAN), first.name)
        scan.output.insert(0, editor.new_name())
        body.input.insert(0, scalar_info(state.name))
        with editor.extending(body):
            body.output.insert(0, scalar_info((state + increment).name))
        return state


def _add_defaults(call: Any, function: Any) -> None:
    """onnx's inliner would leave them out."""
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(each for each in function.attribute_proto if each.name not in given)


def _take_opsets(function: Any, model: Any) -> None:
    """The inliner passes over a function of another opset, though its ops mean the same in both."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for entry in function.opset_import:
        entry.version = versions.get(entry.domain, entry.version)
