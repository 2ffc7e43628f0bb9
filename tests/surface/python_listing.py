"""Lists what the built package offers. Annotations are left out: they bind no program."""

import ast
import importlib
import importlib.util
import inspect
import os
import sys
import types

from unavailable import UnavailableError


def load(build, name):
    if not any(build.glob("python/symmem/_core.*so")):
        raise UnavailableError("built without SYMMEM_BUILD_PYTHON")
    sys.path.insert(0, str(build / "python"))
    return importlib.import_module(name)


def is_public(name):
    protocols = ("__init__", "__enter__", "__exit__", "__array__", "__dlpack")
    return not name.startswith("_") or name.startswith(protocols)


def parameters(function):
    if inspect.isfunction(function):
        signature = inspect.signature(function)
        bare = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
        return str(inspect.Signature(bare))
    # nanobind gives the signature as the first line of the documentation.
    [definition] = ast.parse(f"def {function.__doc__.splitlines()[0]}: ...").body
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(definition.args)})"


def describe(name, thing):
    if inspect.isclass(thing):
        yield f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
        for member in filter(is_public, vars(thing)):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif not isinstance(thing, types.WrapperDescriptorType):  # What has no constructor has this.
        yield name + parameters(thing) if callable(thing) else name


def describe_module(module):
    for name in {*module.__all__, *filter(is_public, vars(module))} - {"torch", "triton"}:
        yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def attributes(name, instance):
    return {f"{name}.{attribute}" for attribute in filter(is_public, vars(instance))}


def list_python(build):
    symmem = load(build, "symmem")
    version = describe("symmem.__version__", symmem.__version__)
    return {*describe_module(symmem), *version, *attributes("symmem.Error", symmem.Error(""))}


def list_torch(build):
    if not importlib.util.find_spec("torch") or not importlib.util.find_spec("triton"):
        raise UnavailableError("torch or Triton is not installed")
    module = load(build, "symmem.torch")
    import torch
    import torch.distributed as dist

    dist.init_process_group("symmem", store=dist.HashStore(), rank=0, world_size=1)
    handle = module.rendezvous(module.empty(1, device="cpu"), dist.group.WORLD)
    dist.destroy_process_group()
    schemas = {
        f"torch.ops.symmem.{str(schema).removeprefix('symmem::')}"
        for schema in torch._C._jit_get_all_schemas()
        # Stock has names with an underscore, so only our twins for the compiler are private.
        if schema.name.startswith("symmem::") and not schema.name.startswith("symmem::_ordered_")
    }
    members = attributes("symmem.torch._SymmetricMemory", handle)
    os.environ["TRITON_INTERPRET"] = "1"  # Its functions are then plain ones.
    helpers = describe_module(load(build, "symmem.triton"))
    entries = {*describe_module(module), *members, *schemas, *helpers}
    # Only a rendezvous makes a handle.
    return {entry for entry in entries if "_SymmetricMemory.__init__" not in entry}
