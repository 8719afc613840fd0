"""A CUDA graph for the CPU: it repeats the recorded operators on the same memory, and no Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from normswap.replay.tensors import lie_alike, span, with_strides


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            read = {
                t.untyped_storage().data_ptr() for t in tree_leaves(given) if torch.is_tensor(t)
            }
            made = [
                (i, t.detach())
                for i, t in enumerate(tree_leaves(result))
                if torch.is_tensor(t) and t.untyped_storage().data_ptr() not in read
            ]
            self.steps.append((operator, given, made))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, (args, kwargs), made in self.steps:
                results = tree_leaves(operator(*args, **kwargs))
                for i, tensor in made:
                    tensor.data.copy_(results[i])


# PyTorch stores something on a mode's method in its first call, which a block would be blamed for.
with Recorder():
    torch.ones(1)


class RecordingPool:
    generator = torch.default_generator
    forbidding_waits = staticmethod(contextlib.nullcontext)
    borrow = staticmethod(torch.Tensor.detach)

    def __init__(self, device):
        self.device, self.is_usable = device, True

    def serves(self, device):
        return self.is_usable

    def retire(self):
        self.is_usable = False

    def reserved(self):
        return 0

    def reserve(self, size):
        pass

    @staticmethod
    def why_not_on(device):
        return None

    @staticmethod
    def release_closed():
        pass

    @staticmethod
    def slots(likes, strides):
        """Unlike a real capture, this one computes, so indices must be valid."""
        with _disable_current_modes(), torch.no_grad():
            slots = with_strides(likes, strides)
            for slot, like in zip(slots, likes, strict=True):
                span(slot).copy_(span(like)) if lie_alike(slot, like) else span(slot).zero_()
            return slots

    @staticmethod
    def seconds(replay):
        """By this, every replay pays, however busy the machine is."""
        return 0.0

    def capture(self, function, is_apart=False):
        """Like a real capture, it leaves the generator alone and the results unwritten."""
        with torch.random.fork_rng([]), Recorder() as recorder:
            result = function()
        for _, _, made in recorder.steps:
            for _, tensor in made:
                if tensor.is_floating_point():
                    span(tensor.data).fill_(float("nan"))
        return recorder.replay, result
