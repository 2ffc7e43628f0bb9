"""Keeps the symmetric buffers of torch's compiler for the operations that need them, anywhere."""

import random
from typing import Any

from torch._inductor import comm_lowering, ir
from torch._inductor.codegen import wrapper
from torch._inductor.virtualized import V

# An id names a buffer for the life of the process, so it must not follow the user's seed.
_ids = random.SystemRandom()


def _is_symmetric(buffer: Any) -> bool:
    return buffer.node is not None and isinstance(
        buffer.node.get_output_spec(), ir.CommBufferLayout
    )


def _leave_collectives_operands() -> None:
    """Ours take ordinary memory, which may have a dynamic shape and may be a graph's output."""
    realize = comm_lowering.realize_as_comm_buffer

    def realize_for_others(*args: Any, **kwargs: Any) -> None:
        namespace = getattr(V.graph.current_node.target, "namespace", None)
        if namespace not in ("symm_mem", "_c10d_functional"):
            realize(*args, **kwargs)

    setattr(comm_lowering, "realize_as_comm_buffer", realize_for_others)  # noqa: B010


def _never_compute_in_place() -> None:
    """Before 2.14, a kernel may be told that its input is in a buffer that was never filled."""
    can_reuse: Any = wrapper.PythonWrapperCodegen.can_reuse

    def can_reuse_if_ordinary(self: Any, source: Any, kernel: Any = None) -> bool:
        if kernel is not None and any(map(_is_symmetric, [source, *kernel.get_outputs()])):
            return False
        return bool(can_reuse(self, source, kernel))

    setattr(wrapper.PythonWrapperCodegen, "can_reuse", can_reuse_if_ordinary)  # noqa: B010


def _allocate_on_the_cpu_too() -> None:
    write_for_gpu = wrapper.AllocateLine._codegen_comm_buffer

    def write(line: Any, code: Any) -> None:
        node = line.node
        if node.get_device().type != "cpu":
            write_for_gpu(line, code)
            return
        size, stride = map(line.wrapper.codegen_shape_tuple, (node.get_size(), node.get_stride()))
        code.writeline(
            f"{node.get_name()} = empty_strided_p2p({size}, {stride}, {node.get_dtype()}, 'cpu', "
            f"{node.get_output_spec().group_name!r}, alloc_id={_ids.getrandbits(64)})"
        )

    setattr(wrapper.AllocateLine, "_codegen_comm_buffer", write)  # noqa: B010


def adapt() -> None:
    _leave_collectives_operands()
    _never_compute_in_place()
    _allocate_on_the_cpu_too()
    if hasattr(wrapper, "random"):
        setattr(wrapper, "random", _ids)  # noqa: B010
