"""Fuses all-reduce, residual, RMSNorm and fp8 in a functional graph of an engine's operations."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node

aten, ops = torch.ops.aten, torch.ops.symmem
_convert = torch.ops.prims.convert_element_type.default

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max
_LEAST_SCALE = 1 / (_FP8_MAX * 512)
_GROUP_COLUMNS, _TMA_ROWS = 128, 4
_MODEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Vocabulary:
    """An engine's operations, by their qualified names."""

    #: (input, group)
    all_reduce: str
    #: (input, weight, epsilon, variance_size)
    norm: str
    #: (input, residual, weight, epsilon, variance_size) -> (output, residual)
    add_norm: str
    #: (fp8, input, scale)
    static_fp8: str
    #: (fp8, input, scales, most_scale)
    per_token_fp8: str
    #: (input, fp8, scales, size, least, min, max, is_power_of_two, is_by_column, is_aligned)
    per_group_fp8: str
    #: The name for torch.ops.symmem of an all-reduce's group.
    group_name: Callable[[str], str]


@dataclass
class _Quantization:
    fp8: Node
    static_scale: Node | None = None
    #: The scales that are chosen if there is no static one, unless nothing uses them.
    scales: Node | None = None
    #: The operation's scale_layout, power_of_two and row_align.
    layout: tuple[str, bool, int] = ("per_row", False, 1)


def fits(input: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> bool:
    """Whether the fused norm takes these operands."""
    return (
        input.dtype in _MODEL_FLOATS
        and weight.dtype in (input.dtype, torch.float32)
        and weight.shape == input.shape[-1:]
        and (residual is None or (residual.dtype, residual.dim()) == (input.dtype, input.dim()))
    )


def fuse(graph: Graph, words: Vocabulary) -> int:
    """Gives the number of all-reduces that it has fused."""
    norms = [node for node in graph.nodes if _name(node.target) in (words.norm, words.add_norm)]
    count = sum(_fuse_norm(norm, words) for norm in norms)
    graph.eliminate_dead_code()
    return count


def _fuse_norm(norm: Node, words: Vocabulary) -> bool:
    arguments = _arguments(norm)
    if _name(norm.target) == words.norm:
        arguments.insert(1, None)
    total, residual, weight, epsilon, variance_size = arguments
    if residual is not None and _name(total.target) != words.all_reduce:
        total, residual = residual, total
    if _name(total.target) != words.all_reduce or weight is None or variance_size is not None:
        return False
    # With a residual the plain sum is never made. Without, it is made where the norm is.
    others = [user for user in total.users if user is not norm]
    if total is residual or any(residual is not None or user < norm for user in others):
        return False
    weight, offset = _without_offset(weight)
    if not fits(_value(total), _value(weight), _value(residual)):
        return False

    output, new_residual = (norm, total) if residual is None else (_item(norm, 0), _item(norm, 1))
    input, group = _arguments(total)
    operands = [input, weight, epsilon, words.group_name(group), residual, offset]
    quantization = _find_quantization(output, words) if output else None
    with norm.graph.inserting_before(norm):
        if quantization is None:
            results = _call(norm.graph, ops.all_reduce_rms_norm.default, *operands)
            replaced = [output, new_residual]
        else:
            operands += [quantization.static_scale, *quantization.layout]
            results = _call(norm.graph, ops.all_reduce_rms_norm_fp8.default, *operands)
            replaced = [quantization.fp8, quantization.scales, new_residual]
    for old, new in zip(replaced, results, strict=True):
        if old is not None:
            old.replace_all_uses_with(new)
    return True


def _without_offset(weight: Node) -> tuple[Node, float]:
    """Gemma's weight is `weight.float() + 1`."""
    terms = _operands_of(weight, aten.add.Tensor)
    if not terms or not isinstance(terms[1], float) or _value(weight).dtype != torch.float32:
        return weight, 0.0
    return _before_widening(terms[0]), terms[1]


def _find_quantization(output: Node, words: Vocabulary) -> _Quantization | None:
    """What turns the norm's output to fp8, if nothing else needs that output."""
    users = list(output.users)
    if len(users) == 1 and users[0].target is auto_functionalized:
        found = _as_kernel(users[0], output, words)
    else:
        found = _as_arithmetic(output)
    if found is None or (scale := found.static_scale) is None:
        return found
    value = _value(scale)
    is_ready = scale.op in ("placeholder", "get_attr") and scale < output
    return found if is_ready and value.dtype == torch.float32 and value.numel() == 1 else None


def _as_kernel(call: Node, output: Node, words: Vocabulary) -> _Quantization | None:
    kernel: Any = call.args[0]
    given: list[Any] = [call.kwargs.get(each.name) for each in kernel._schema.arguments]
    fp8, scales = _item(call, 1), _item(call, 2)
    if fp8 is None or _value(fp8).dtype != _FP8:
        return None
    # The engine may have padded the result. Comparing the sizes themselves could add a guard.
    if str(_value(fp8).shape) != str(_value(output).shape):
        return None
    if _name(kernel) == words.static_fp8 and given[1] is output:
        return _Quantization(fp8, static_scale=given[2])
    if _name(kernel) == words.per_token_fp8 and given[1] is output and given[3] is None:
        return _Quantization(fp8, scales=scales)
    if _name(kernel) == words.per_group_fp8 and given[0] is output and given[3] == _GROUP_COLUMNS:
        is_power_of_two, is_by_column, is_aligned = given[7:]
        order = "groups_by_column" if is_by_column else "groups_by_row"
        layout = order, is_power_of_two, _TMA_ROWS if is_aligned else 1
        return _Quantization(fp8, scales=scales, layout=layout) if _value(fp8).dim() == 2 else None
    return None


def _as_arithmetic(output: Node) -> _Quantization | None:
    """(output.float() * scale.reciprocal()).clamp(-448, 448).to(fp8)"""
    wide = _user(output, _convert, torch.float32) or output
    product = next((user for user in wide.users if user.target is aten.mul.Tensor), None)
    if product is None or product.args[0] is not wide:
        return None
    clamped = _user(
        _user(product, aten.clamp_min.default, -_FP8_MAX), aten.clamp_max.default, _FP8_MAX
    )
    fp8, inverse = (
        _user(clamped, _convert, _FP8),
        _operands_of(product.args[1], aten.reciprocal.default),
    )
    if fp8 is None or not inverse:
        return None
    magnitudes = _user(output, aten.abs.default)
    if not {*output.users, *wide.users} <= {wide, product, magnitudes}:
        return None
    if magnitudes is None:
        return _Quantization(fp8, static_scale=inverse[0])
    # (output.abs().amax(-1).unsqueeze(-1).float() / 448).clamp(min=least)
    most = _user(_user(magnitudes, aten.amax.default, [-1]), aten.unsqueeze.default, -1)
    ratio = _user(_user(most, _convert, torch.float32) or most, aten.div.Tensor, _FP8_MAX)
    scales = _user(ratio, aten.clamp_min.default, _LEAST_SCALE)
    return _Quantization(fp8, scales=scales) if scales is inverse[0] else None


def _name(target: object) -> str | None:
    return target.name() if isinstance(target, torch._ops.OpOverload) else None


def _value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, Node) else node


def _arguments(node: Any) -> list[Any]:
    """All of them, in the order of the schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)]


def _operands_of(node: Any, target: object) -> tuple[Any, ...]:
    return node.args if isinstance(node, Node) and node.target is target and not node.kwargs else ()


def _before_widening(node: Node) -> Node:
    operands = _operands_of(node, _convert)
    return operands[0] if operands else node


def _user(node: Node | None, target: object, *constants: object) -> Node | None:
    """The call `target(node, *constants)`, if the graph has it."""
    users = node.users if node else ()
    return next((user for user in users if _operands_of(user, target) == (node, *constants)), None)


def _item(node: Node, index: int) -> Node | None:
    return _user(node, operator.getitem, index)


def _call(graph: Graph, op: Any, *operands: Any) -> list[Node]:
    """Inserts the call, and gives its results."""
    call = graph.call_function(op, operands)
    with _value(operands[0]).fake_mode:
        call.meta["val"] = op(*map(_value, operands))
    items = []
    for index, value in enumerate(call.meta["val"]):
        items.append(graph.call_function(operator.getitem, (call, index)))
        items[-1].meta["val"] = value
    return items
