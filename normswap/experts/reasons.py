"""Why experts run their original code."""

from normswap.reasons import Reasons


class ExpertsReason(Reasons):
    EXPERTS_BACKEND = "their back end is `{}`, and only transformers' own `grouped_mm` is fused"
    NOT_OWN = "`{}` has been replaced, or is not part of {} or PyTorch"
    OTHER_FORMULA = "the code of this version of {} computes another formula than the fused one"
    UNCHECKED = "the library's code could not be compared with the fused formula ({})"
    LACKS = "it has no attribute `{}`, which the fused call needs"
    UNCACHED = "a weight is parametrised, and the call is outside `parametrize.cached()`"
    EXPERTS_PICKED = "transformers picked `{}` for this call"
    EXPERT_PARALLEL = "expert parallelism splits them over several ranks"
    EXPERTS_ARGUMENTS = (
        "the call passes something other than hidden states, top-k indices and weights"
    )
    EXPERTS_NOT_SWAPPED = "a module that it wraps is excluded, or was not patched"
    WRAPPED_HOOKED = "a module that it wraps has hooks or a `forward` of its own"
    MATMUL_LOOPS = (
        "in {} on this device a grouped matmul loops over the experts, so PEFT merges the adapter"
    )
    ADAPTER_ELSEWHERE = "`{}` has an adapter, and is not the weight of one of the two matmuls"
    ADAPTED_WEIGHT_READ = "its own code reads `{}`, which has an adapter"
