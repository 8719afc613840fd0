"""Why a block is not replayed."""

from normswap.reasons import Reasons


class ReplayReason(Reasons):
    # The job.
    NO_BLOCKS = "the model has no repeated blocks"
    WARMING_UP = "a block runs as usual in its first two passes, and for one after a change"
    NOT_CALLED = "its caller was replayed whole or compiled, or skipped it, in the latest pass"
    OTHER_CHECKPOINT = "its checkpoint offloads, is selective, or is not PyTorch's plain one"
    NESTED = "it runs in a wider or reentrant checkpoint, a backward or saved-tensor hooks"
    INSIDE = "the block around it is examined or replayed as a whole"
    ALREADY_CAPTURING = "another CUDA graph is being captured"
    OTHER_STREAM = "it runs on a stream other than the default one"
    ALLOCATOR = "graphs need NVIDIA's driver and PyTorch's native allocator"
    OTHER_THREAD = "the thread {} may use the GPU, which it could not during a capture"
    NEW_BRANCH = "it runs other code or fills a cache at this shape, which is yet to be checked"
    PROFILED = "a Python profiler or debugger is running, so the block cannot be observed"
    MEMORY = "too little GPU memory is free to keep graphs beside the job's own peak"

    # The batch.
    NEW_SHAPE = "its arguments' shapes have not recurred often enough for a graph"
    TOO_MANY_GRAPHS = "it has as many graphs as it may have, or they kept being discarded"
    NO_GAIN = "replay is no faster on a batch of this size, as when the GPU is busy already"
    PENDING = "an earlier forward's activations still lie in the graphs' memory"
    TENSOR_KIND = "it uses a {} that is sharded or otherwise not a plain dense tensor"
    OTHER_DEVICE = "it uses a tensor on {}"
    MISALIGNED = "an argument does not start at a multiple of 16 bytes"

    # The block.
    HOOKED = "{} has a hook or is compiled, and a replay would skip that"
    TOO_MUCH_STATE = "its state cannot be checked on each call, since it can reach {}"
    KEEPS_CHANGING = "its attributes, weights or globals change from call to call"
    CHANGES_STATE = "it changes an attribute or a global"
    CALLS = "it calls `{}`, which a replay would skip"
    COLLECTIVE = "it communicates with other ranks"
    INNER_BACKWARD = "it runs a backward of its own, as a tiled MLP does"
    HOST_GENERATOR = "it uses a random generator other than the GPU's default one"
    RANDOM_BACKWARD = "its backward draws random numbers"
    WAITS = "it waits for the GPU's data, in {}"
    FFT = "it takes a Fourier transform, whose plan PyTorch may free under a graph"
    WRITES_TENSOR = "it writes to an argument, a weight, a buffer or a global tensor"
    KEEPS_TENSOR = "it keeps a tensor that it has computed, or hides one from its checkpoint"
    OUTSIDE_TENSOR = "it uses a tensor that is neither an argument nor found among its attributes"
    INDEPENDENT = "it returns results that share no work, and may each get a backward of their own"
    INNER_RESULT = "one of its results is computed from another, such as an attention map"
    RETURNS_ALIAS = "it returns a view of an argument or a weight, or two views of one tensor"
    CAPTURE_FAILED = "capturing it failed with {}: {}"
    REPLAY_DIFFERS = "its first replay did not give what its own code gives"
    EAGER_BACKWARD = "only its forward was replayed: in the backward, {}"
