"""Why a LoRA layer runs PEFT's code, or its 4-bit base layer that of bitsandbytes."""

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
    BASE_HOOKED = "the 4-bit layer has hooks or a `forward` of its own"
    BASE_REPLACED = "the 4-bit layer's `forward`, or a function that it calls, is not bitsandbytes'"
    UNSETTLED = "bitsandbytes sets the layer's quantisation state or dtypes in this call"
    WEIGHT_FORMAT = "the 4-bit weight is stored in an unusual way, or on another device"
    WEIGHT_SIZE = "the 4-bit weight has {} elements, and the kernel needs a multiple of 8 below 2³¹"
    WEIGHT_INPUT = "the input's width or dtype does not fit the 4-bit weight"
    COMPUTE_DTYPE = "the kernel does not cover a compute dtype of {} with a matmul in {}"
    NOT_NVIDIA = "the kernel that dequantises needs an NVIDIA card"
    FEW_ROWS = "for so few rows, bitsandbytes multiplies without dequantising"
    FIRST_IN_CAPTURE = "its first call is in a CUDA graph capture, where it cannot be checked"
    TRIAL_FAILED = "a trial of this bitsandbytes raised {}"
    OTHER_BITS = "this bitsandbytes dequantises to other bits than our kernel"
    OTHER_PRODUCT = "this bitsandbytes does not compute `x @ weight.T + bias`"
