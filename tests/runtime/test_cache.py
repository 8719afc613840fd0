import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normswap.layout import describe
from normswap.runtime import cache
from normswap.runtime.cache import LayoutCache


def freed():
    tensor = torch.ones(4, 4)
    tensor.untyped_storage().resize_(0)
    return tensor


TENSORS = [
    None,
    torch.ones(4, 4),
    torch.ones(4, 4).T,
    torch.ones(4, 4).half(),
    torch.ones(4, 4).requires_grad_(),
    torch.nn.Parameter(torch.ones(4, 4)),
    torch.ones(17)[1:].view(4, 4),
    torch.ones(4, 4, device="meta"),
    torch.ones(2, 4),
    freed(),
]


def layout(tensor):
    if tensor is None:
        return None
    has_memory = not tensor.is_meta and tensor.untyped_storage().nbytes() > 0
    facts = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset())
    return *facts, has_memory, tensor.requires_grad


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, len(TENSORS) - 1)), min_size=2))
def test_a_value_comes_back_for_its_own_layout_and_context_alone(changes):
    entries, oracle, tensors = {}, {}, [TENSORS[1], None]
    caches = [LayoutCache(entries), LayoutCache(entries)]
    for step, (position, choice) in enumerate(changes):
        tensors[position] = TENSORS[choice]
        call, context, one = (TENSORS[1], *tensors), step % 5 == 4, caches[step % 7 == 6]
        key = (*map(layout, call), context)
        assert one.get(call, context) == oracle.get(key)
        if key not in oracle:
            oracle[key] = one.put(call, describe(call), context, f"plan {step}")


def test_a_repeated_call_is_not_described_even_if_its_plan_came_from_another_class(monkeypatch):
    plans, parameters, trained = LayoutCache(), (TENSORS[5], TENSORS[5]), (TENSORS[4], TENSORS[4])
    plans.put(parameters, describe(parameters), None, "plan")
    plans.get(trained, None)
    monkeypatch.delattr(cache, "describe")
    assert plans.get(trained, None) == "plan"
