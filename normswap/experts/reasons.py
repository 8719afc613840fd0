"""Why experts run their original code."""

from normswap.reasons import Reasons


class ExpertsReason(Reasons):
    EXPERTS_BACKEND = "their back end is `{}`, and only transformers' own `grouped_mm` is fused"
    EXPERTS_PICKED = "transformers picked `{}` for this call"
    EXPERT_PARALLEL = "they are split over several ranks"
    EXPERTS_ARGUMENTS = "the call passes something other than tokens, their experts and weights"
    EXPERTS_NOT_SWAPPED = "a module that it wraps is excluded, or was not patched"
    WRAPPED_HOOKED = "a module that it wraps has hooks or a `forward` of its own"
    ADAPTER_ELSEWHERE = "`{}` has an adapter, and is not the weight of one of the two matmuls"
    ADAPTED_WEIGHT_READ = "its own code reads `{}`, which has an adapter"
