"""Runs the samples of PyTorch's own op tests through `from_torch`, and compares with PyTorch.

Tracing is the cost. So one module computes several samples, and each graph runs several times:
on the samples' own values, and on values at which ops have their edges.
"""

import functools
import random
import re
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import hetu_bn as ht
from hetu_bn.interop.pytorch.model import as_array

# The ops that may draw would first seed PyTorch's generator, for which a module is refused.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
# Importing PyTorch's tests freezes `torch.backends`, whose flags other tests of this process set.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True
OPS = {op.full_name: op for op in invocations.op_db}
PER_MODULE = 16
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-2, "float32": 2e-4, "float64": 1e-7}
# Zeros, ties and the kinks of activations; the ends of a probability; saturation.
FLOAT_EDGES = [0, 0, 1, -1, 0.5, -0.5, 2, 3, -3, 6], [0, 1, 0.5], [0, 1, -1, 20, -20, 800, -800]
INTEGER_EDGES = ([1, -1, 2, 3, -7, 2**53 + 1, 2**62 + 3, -(2**60) - 1],)
# A variance must not be negative, and huge weights in a chain of products leave only rounding.
ONLY_THE_INPUT = "batch_norm|multi_head_attention"

# Where PyTorch's own answer is arbitrary, only its type and shape are compared. That goes for
# any sample that draws random numbers, for memory that nothing has written,
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided"}
UNINITIALIZED |= {"new_empty", "new_empty_strided"}
# and, unless `stable=True`, for which of several equal values these ops put first.
UNSTABLE = {"argsort", "msort", "nanquantile", "quantile", "sort", "topk"}
# PyTorch computes these integers in floats, so how it rounds large ones is arbitrary too.
IN_FLOATS = {"linspace", "logspace"}


class Answer(NamedTuple):
    tensors: list  # what it was given
    outputs: list
    gradients: dict  # by the tensor's number


@dataclass
class Sample:
    """One call of an op. `leaves` are its flattened arguments."""

    op: Any
    index: int
    leaves: list
    structure: Any

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        result = self.op(*args, **kwargs)
        return [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]

    def __str__(self):
        leaves = [list(x.shape) if torch.is_tensor(x) else x for x in self.leaves]
        return f"sample {self.index}, {pytree.tree_unflatten(leaves, self.structure)}"

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    @functools.cached_property
    def answer(self):
        return self.answer_for(self.tensors)

    @functools.cached_property
    def is_arbitrary(self):
        with Draws() as draws:
            self(*(x.clone() for x in self.tensors))
        return draws.found or self.op.full_name in UNINITIALIZED

    def answer_for(self, tensors):
        """PyTorch's, or None if it refuses these values or gives no tensor."""
        try:
            outputs = self(*(x.clone() for x in tensors))
        except Exception:
            return None
        gradients = {}
        # One at a time, since PyTorch refuses the whole call if one of them can have no gradient.
        for index, x in enumerate(tensors):
            if x.is_floating_point() and self.op.supports_autograd:
                given = [*tensors[:index], x := x.clone().requires_grad_(), *tensors[index + 1 :]]
                try:
                    results = self(*(each.clone() for each in given))
                    loss = sum((y * weights_for(y)).sum() for y in results if y.requires_grad)
                    (gradient,) = torch.autograd.grad(loss, x, materialize_grads=True)
                    gradients[index] = gradient.to_dense() + torch.zeros_like(x)
                except Exception:
                    continue
        return Answer(tensors, outputs, gradients) if outputs else None

    def answer_at(self, pool, rng):
        """For values from the pool. Indices stay as they are."""

        def drawn(index, x):
            is_operand = index == 0 or isinstance(self.op, BinaryUfuncInfo)
            is_free = x.is_floating_point() and not re.search(ONLY_THE_INPUT, self.op.name)
            if x.dtype == torch.bool or not (is_operand or is_free):
                return x
            return torch.tensor(np.array(rng.choice(pool, x.shape))).to(x.dtype)

        if self.op.name in IN_FLOATS and pool in INTEGER_EDGES:
            return self.answer
        found = self.answer_for([drawn(*each) for each in enumerate(self.tensors)])
        is_alike = found and found.gradients.keys() == self.answer.gradients.keys()
        return found if is_alike else self.answer

    def has_ties(self, answer):
        _, kwargs = pytree.tree_unflatten(self.leaves, self.structure)
        if self.op.name not in UNSTABLE or kwargs.get("stable"):
            return False
        return answer.tensors[0].unique().numel() < answer.tensors[0].numel()


class Draws(TorchDispatchMode):
    """Notes whether any op draws random numbers."""

    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before, result = torch.get_rng_state(), func(*args, **(kwargs or {}))
        self.found |= not torch.equal(before, torch.get_rng_state())
        return result


class Calls(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, tensors):
        """The first is there since a module needs an input, and `arange` takes no tensor."""
        given = iter(tensors[1:])
        return [each(*(next(given) for _ in each.tensors)) for each in self.samples]


def samples_of(name, dtype, limit=None):
    """Those in which PyTorch gives tensors on the CPU: all, or a seeded choice of `limit`."""
    op, dtype = OPS[name], getattr(torch, dtype)
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples = [
        Sample(op, index, *pytree.tree_flatten(((each.input, *each.args), each.kwargs)))
        for index, each in enumerate(op.sample_inputs("cpu", dtype))
    ]
    random.Random(name).shuffle(samples)
    chosen = []
    for sample in samples:
        if len(chosen) != limit and sample.answer:
            chosen.append(sample)
    return sorted(chosen, key=lambda sample: sample.index)


def weights_for(output):
    """What the outputs are summed with. They differ, so that a gradient shows where it went."""
    return (torch.arange(output.numel()) * 7 % 11 / 8 + 0.25).reshape(output.shape).to(output.dtype)


def difference(got, want, counts):
    """In words, or "" if there is none. `counts` is a mask of the elements to compare."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    if tolerance := TOLERANCES.get(want.dtype.name):
        got, want = got.astype(float), want.astype(float)
        scale = 1 + np.abs(want[np.isfinite(want)]).max(initial=0) / 100  # for terms that cancel
        differs = counts & ~np.isclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    else:
        differs = counts & (got != want)
    return f"has {got[differs][:4]}, not {want[differs][:4]}" if differs.any() else ""


def differences(sample, answer, values):
    """`values` gives ours: the outputs, and then the gradients."""
    is_fixed, has_ties = not sample.is_arbitrary, sample.has_ties(answer)
    for index, want in enumerate(map(as_array, answer.outputs)):
        is_order = index == 1 or sample.op.name == "argsort"
        if found := difference(next(values), want, is_fixed and not (has_ties and is_order)):
            yield f"output {index} {found}"
    for index, gradient in answer.gradients.items():
        # We may have another gradient where PyTorch's, or the value itself, is no number.
        counts = gradient.isfinite() & (is_fixed and not has_ties)
        if answer.outputs[0].shape == gradient.shape:
            counts &= ~answer.outputs[0].isnan()
        elif answer.tensors[index].isnan().any():
            counts &= ~answer.outputs[0].isnan().any()
        if found := difference(next(values), as_array(gradient), counts.numpy()):
            yield f"gradient {index} {found}"


def faults(samples, dtype, free_sizes):
    """A list of what differs for each sample. It raises if the one module for all is refused."""
    given = [torch.zeros(()), *(x.clone() for sample in samples for x in sample.tensors)]
    options = {} if free_sizes else {"dynamic_shapes": ([None] * len(given),)}
    model = ht.from_torch(Calls(samples), (given,), **options)
    slots, outputs, fetches = iter(model.inputs[1:]), iter(model.outputs), []
    for sample in samples:
        inputs = [next(slots) for _ in sample.tensors]
        pairs = [(next(outputs), want) for want in sample.answer.outputs]
        fetches += [y for y, _ in pairs]
        if wanted := [inputs[index] for index in sample.answer.gradients]:
            terms = [
                (y * as_array(weights_for(z))).sum() for y, z in pairs if z.is_floating_point()
            ]
            fetches += ht.gradients(ht.sum_op(terms), wanted)
    executor = ht.Executor(fetches, backends=["numpy"])

    found, rng = [[] for _ in samples], np.random.default_rng(0)
    for pool in None, *(FLOAT_EDGES if "float" in dtype else INTEGER_EDGES):
        answers = [sample.answer_at(pool, rng) if pool else sample.answer for sample in samples]
        fed = [given[0], *(x for answer in answers for x in answer.tensors)]
        feeds = dict(zip(model.inputs, map(as_array, fed), strict=True))
        values = (value.asnumpy() for value in executor.run(feed_dict=feeds))
        for own, sample, answer in zip(found, samples, answers, strict=True):
            where = f" for values among {pool}" if pool else ""
            own += [problem + where for problem in differences(sample, answer, values)]
    return found


def outcomes(samples, dtype, free_sizes):
    """For each sample a kind, "same", "refused", "wrong" or "crashed", and the details."""
    if not samples:
        return []
    if len(samples) > PER_MODULE:
        parts = [samples[i : i + PER_MODULE] for i in range(0, len(samples), PER_MODULE)]
        return [each for part in parts for each in outcomes(part, dtype, free_sizes)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = faults(samples, dtype, free_sizes)
        return [("wrong", own[0]) if own else ("same", "") for own in found]
    except Exception as error:
        if samples[1:]:
            return [outcomes([sample], dtype, free_sizes)[0] for sample in samples]
        kind = "refused" if isinstance(error, ht.UnsupportedError) else "crashed"
        return [(kind, f"{type(error).__name__}: {error}")]
