"""Lets tests and benchmarks import a recipe, which finds `helpers` beside it, as a script does."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
