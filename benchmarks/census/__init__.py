"""What normswap takes in the installed transformers and diffusers, and why it leaves the rest.

Names pick the classes to count here; the product itself never looks at them.
"""

import os
import sys

import torch

# Forked workers cannot use a GPU, so only `--specs`, which has none, runs on one.
if "--specs" not in sys.argv:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Both are read when Triton and transformers are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
