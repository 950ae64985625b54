"""The autograd.Function that AOTAutograd defines for a graph. No other graph shares the class, so it may be patched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Method = Callable[..., Any]
Backward = Callable[[Any, Sequence[Any]], Any]  # of autograd's context and the gradients


@contextmanager
def for_each_defined(extend: Callable[[Any], None]) -> Iterator[None]:
    """Around AOTAutograd, which defines the class whether it traces a graph or finds it in the cache.

    It gives no handle on the class. Dynamo's lock lets only one thread compile, so a new one is this graph's.
    """
    earlier = set(torch.autograd.Function.__subclasses__())
    yield
    for function in set(torch.autograd.Function.__subclasses__()) - earlier:
        if hasattr(function, "compiled_fw"):
            extend(function)


def attach_note(metadata: Any, note: Any) -> None:
    """To AOTAutograd's description of a forward graph, which reaches the class, and goes through the cache."""
    metadata.torchfuser_note = note


def note_of(function: Any) -> Any:
    metadata = function.maybe_subclass_metadata.fw_metadata if has_subclasses(function) else function.metadata
    return getattr(metadata, "torchfuser_note", None)


def has_subclasses(function: Any) -> bool:
    """Among its inputs or results. The graph then works on the tensors inside them."""
    return bool(function.maybe_subclass_metadata)


def wrap_forward(function: Any, wrap: Callable[[Method], Method]) -> None:
    function.forward = staticmethod(wrap(function.forward))


def wrap_saved_tensors(function: Any, wrap: Callable[[Method], Method]) -> None:
    """The getter of the context's `saved_tensors`."""
    context_class = function._backward_cls
    context_class.saved_tensors = property(wrap(context_class.saved_tensors.__get__))


def wrap_raw_saved_tensors(function: Any, prepare: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
    """`prepare` gets a context's SavedTensor objects before a user or compiled autograd does."""
    context_class, key_of = function._backward_cls, function._compiled_autograd_key
    raw = context_class._raw_saved_tensors.__get__

    def prepared_key(context: Any) -> Any:  # compiled autograd asks for it just before it collects them in C++
        prepare(raw(context))
        return key_of(context)

    context_class._raw_saved_tensors = property(lambda context: prepare(raw(context)))
    function._compiled_autograd_key = staticmethod(prepared_key)


def divert_backward(
    function: Any, when: Callable[[Sequence[Any]], bool], ours: Callable[[Backward, Any, Sequence[Any]], Any]
) -> None:
    """If `when` holds for the gradients, `ours` runs instead. It gets the original, the context and the gradients."""
    original = function.backward
    boxed = getattr(function, "boxed_grads_call", False)  # after torch 2.11, gradients come as one list

    def call_original(context: Any, grads: Sequence[Any]) -> Any:
        return original(context, grads) if boxed else original(context, *grads)

    @torch.compiler.disable  # a compiled function may call .backward(), and Dynamo would then trace this
    def backward(context: Any, *args: Any) -> Any:
        grads = args[0] if boxed else args
        if when(grads):
            return ours(call_original, context, grads)
        return original(context, *args)

    function.backward = staticmethod(backward)
