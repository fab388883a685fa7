"""A second device in main memory, whose tensors are as far from the host's as a GPU's are.

PyTorch lets a wrapper claim the device `cpu:1`, and then routes every copy and new tensor for it through Python.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cpu", 1)
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # a GPU takes their indices from the host too


class Held(torch.Tensor):
    is_cpu, __torch_function__ = False, torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        held = cls._make_wrapper_subclass(
            cls, content.shape, content.stride(), content.storage_offset(), dtype=content.dtype, device=DEVICE
        )
        held.content = content
        return held

    @classmethod
    def __torch_dispatch__(cls, function, _types, arguments=(), keywords=None):
        return run(function, arguments, keywords or {})

    def __repr__(self):
        return f"Held({self.content})"

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(DEVICE)

    def untyped_storage(self):
        return self.content.untyped_storage()

    def data_ptr(self):
        return self.content.data_ptr()


def name_of(function):
    return function._schema.name.removeprefix("aten::")


def tensors_in(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def run(function, arguments, keywords):
    """An operation, under the rules that PyTorch has for a GPU."""
    name, operands, target = name_of(function), tensors_in(arguments, keywords), keywords.get("device")
    if target != DEVICE and not any(isinstance(each, Held) for each in operands):
        return function(*arguments, **keywords)
    on_host = [each for each in operands if not isinstance(each, Held)]
    if name in INDEXING and isinstance(arguments[0], Held):
        on_host = [each for each in tensors_in(arguments[2:]) if not isinstance(each, Held)]
    is_written = function._schema.is_mutable and not isinstance(tensors_in(keywords.get("out"), operands)[0], Held)
    if name != "copy_" and not target and (is_written or any(each.dim() for each in on_host)):
        raise RuntimeError(f"Expected all tensors of {function} to be on the same device")
    if keywords.get("generator"):
        raise RuntimeError(f"Expected a generator on the device for {function}")
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(function.name(), "CUDA") and "cpu" not in name:
        raise NotImplementedError(f"{function} has no kernel for CUDA")
    result = on_contents(function, *arguments, **keywords | ({"device": torch.device("cpu")} if target else {}))
    if torch.Tag.inplace_view in function.tags:  # so the wrapper's shape has to follow
        return return_and_correct_aliasing(function, arguments, keywords, result)
    return result if target in (None, DEVICE) else tree_map_only(Held, lambda held: held.content, result)


def on_contents(function, *arguments, **keywords):
    """Calls a function that knows only plain tensors. What it makes is on the device."""
    given = {id(getattr(each, "content", each)): each for each in tensors_in(arguments, keywords)}
    arguments, keywords = tree_map_only(Held, lambda held: held.content, (arguments, keywords))
    return tree_map_only(
        torch.Tensor,
        lambda made: given[id(made)] if id(made) in given else Held(made),
        function(*arguments, **keywords),
    )


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, arguments=(), keywords=None):
        return run(function, arguments, keywords or {})


class _Literals(TorchFunctionMode):
    """These place their tensors without the dispatcher."""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        made = function(*arguments, **(keywords := keywords or {}))
        is_literal = function in (torch.tensor, torch.as_tensor) and str(keywords.get("device")) == str(DEVICE)
        return made.to(DEVICE) if is_literal else made


@contextlib.contextmanager
def placing():
    """Lets this thread make tensors on the device."""
    with _Operations(), _Literals():
        yield
