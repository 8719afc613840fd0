"""Why a LoRA layer runs PEFT's code."""

from normswap.reasons import Reasons


class LoraReason(Reasons):
    NOT_LINEAR = "its adapters are not linear, and only PEFT's linear layers are fused"
    OTHER_ATTRIBUTES = "this PEFT stores its adapters in a way that is not known ({})"
    REPEATED = "the backward of an earlier call has not run yet"
    LORA_ARGUMENTS = "the call passes more than its input, as a batch of mixed adapters does"
    LORA_VARIANT = "the adapter is a variant of LoRA, {}"
    LORA_DROPOUT = "its dropout is not a plain one, works in place or drops everything"
    NO_TENSOR_CORES = "Triton uses no tensor cores before Ampere, so cuBLAS multiplies"
    ADAPTER_BIAS = "the adapter has a bias of its own"
    ADAPTER_HOOKED = "a part of the adapter has hooks or a `forward` of its own"
    ADAPTER_DTYPES = "the adapter's weights and its input differ in dtype"
