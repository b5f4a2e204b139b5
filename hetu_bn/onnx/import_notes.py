"""What a model's exporter tells about its tensors, beyond the graph: mostly PyTorch's notes."""

import re
from typing import Any

CONSTANT = "a constant"  # in place of a parameter's name

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
# ATen's ops whose tensors are the input, a weight or scale, and a bias.
_LAYER = re.compile(r"linear|prelu|conv.*|.*(batch|group|instance|layer|rms)_norm.*")


def _note(proto: Any, key: str) -> str:
    return next((str(entry.value) for entry in proto.metadata_props if entry.key == key), "")


class ExporterNotes:
    """`merges` is whether the exporter, or a tool after it, may have stored equal tensors once."""

    def __init__(self, model: Any) -> None:
        graph, self._producer = model.graph, model.producer_name
        entries = re.findall(r"(\w+): (\w+) target='(.*?)'", _note(graph, _SIGNATURE))
        # By the name in PyTorch's trace, and by that in the `state_dict`.
        self._traced = {
            name: key if kind == "PARAMETER" else CONSTANT for name, kind, key in entries
        }
        self._is_parameter = {key: kind == "PARAMETER" for _, kind, key in entries}
        self._folded = {info.name: _note(info, _FOLDED_FROM) for info in graph.value_info}
        self._paths = {str(node.name).rpartition("/")[0] for node in graph.node}
        # PyTorch's older exporter writes these nodes, and tools that merge tensors remove them.
        is_untouched = any(node.op_type in ("Constant", "Identity") for node in graph.node)
        is_older = self._producer == "pytorch" and not entries and is_untouched
        self.merges = not is_older and self._producer != "hetu_bn"
        self.has_trace = bool(entries)

    def is_parameter(self, tensor: str) -> bool | None:
        """Whether this initializer is a parameter, or was computed from one. None if unknown."""
        if tensor in self._is_parameter:
            return bool(self._is_parameter[tensor])
        if self.has_trace and (sources := re.findall("'(.*?)'", self._folded.get(tensor, ""))):
            return any(map(self._is_parameter.get, sources))
        is_named = self._producer == "pytorch" and not re.match(r"[/_]|val_|\d+$", str(tensor))
        return True if not self.merges or (is_named and not self.has_trace) else None

    def parameter(self, node: Any, role: str, is_only: bool) -> str | None:
        """The `state_dict` name of what the node reads in this role, CONSTANT, or None.

        `is_only` says that the node reads no other stored tensor.
        """
        call = re.search(
            r"aten\.(\w+)\.\w+\]\(args = \((.*)", _note(node, "pkg.torch.onnx.fx_node")
        )
        if not call:
            return None
        op, tensors = call[1], re.findall(r"%(\w+)|None", call[2])
        if not _LAYER.fullmatch(op):
            named = [self._traced[name] for name in tensors if name in self._traced]
            return named[0] if len(named) == 1 and is_only else None
        if "group_norm" in op and node.op_type == "InstanceNormalization":
            return CONSTANT  # the group norm's own scale and bias come after it
        position = {"weight": 1, "scale": 1, "bias": 2}.get(role)
        if position is None or position >= len(tensors):
            return None
        if "batch_norm" in op and node.op_type != "BatchNormalization":  # folded into a layer
            return f"{self.module(node)}.folded_{role}"
        is_filler = not tensors[position] and node.op_type.endswith("Normalization")
        return CONSTANT if is_filler else self._traced.get(tensors[position])

    def module(self, node: Any) -> str | None:
        """The path of the module that made this node, which is the same for each of its calls."""
        if scopes := re.findall("'(.*?)'", _note(node, "pkg.torch.onnx.name_scopes")):
            return str(scopes[-2]) if scopes[1:] else ""
        if self._producer != "pytorch" or not str(node.name).startswith("/"):
            return None
        path = node.name.rpartition("/")[0]
        first_call = re.sub(r"_\d+$", "", path)
        return str(first_call if first_call in self._paths else path)
