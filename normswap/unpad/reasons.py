"""Why a block runs padded."""

from normswap.reasons import Reasons


class UnpadReason(Reasons):
    # The job.
    NO_BLOCKS = "the model has no block that takes a mask"
    EVAL_MODE = "the model is in eval mode; call `model.train()`"
    CAPTURING = "a CUDA graph is being captured"
    UNFOLLOWED = "a Python profiler, a debugger or the block around it keeps it from being verified"
    OBSERVING = "it starts once an optimizer step on such batches has changed the weights"
    NOT_CALLED = "its caller was compiled, or skipped it, in the latest pass"
    NO_GRADIENT = "its output needs no gradient, so nothing shows whether the loss reads padding"
    READS_PADDING = "a gradient reached padded positions, so the loss depends on them"

    # The batch.
    NO_PADDING = "the batch has no padding, or the block is given no mask"
    NO_GAIN = "the batch has too little padding to gain from; unpad=True takes it all the same"
    MASK_KIND = "its mask is not SDPA's or flash attention's, as in an eager or a recurrent layer"
    MASK_PATTERN = "its mask is not that of whole sequences, causal or not, with or without window"
    LABELS = "the batch has a label on padding, on the first token after it, or on an empty row"

    # The block.
    OUTER_CHECKPOINT = "its caller checkpoints it, and would recompute it padded"
    HOOKED = "{} has a hook, is compiled or is wrapped, and would see packed tensors"
    CHANGES_STATE = "it changes an attribute, a global, a buffer or its input"
    COUNTS = "it keeps a running count of tokens, as for an expert's capacity"
    SUMMARISES = "it sums over its tokens, as for a loss that only its backward adds"
    LATER_BLOCK = "a later block runs padded, and is not shown to ignore the values at padding"
    KEEPS_CHANGING = "its attributes or hooks keep changing, and each change needs a verification"
    TOO_MUCH_STATE = "its state cannot be checked on each call, since it can reach {}"
    RANDOM = "it draws random numbers other than for each token's dropout"
    COLLECTIVE = "it communicates with other ranks"
    DEVICE = "it runs on another device than its mask is on"
    CALLABLE = "it is given a function, a class or a module, which may decide what it computes"
    POSITIONS = "it computes the tokens' positions itself"
    MASK_USE = "it does not just pass its mask on to attention over its own tokens"
    NO_FLASH = "the flash kernel, with which it was verified, does not take this call"
    OUTPUT = "it returns something other than a value for each token"
    MIXES = "it carries values from one sequence to the next"
    DIFFERS = "its result on packed tokens differs from the padded one"
    FAILED = "running it on packed tokens failed with {}: {}"
