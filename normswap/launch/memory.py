"""How fast a card's memory is. This file does not need Triton."""

from __future__ import annotations

import torch


def bandwidth(device: int) -> int:
    """Bytes per second, at most."""
    card = torch.cuda.get_device_properties(device)
    # Kilohertz, two transfers a cycle, and a width in bits.
    return 250 * card.memory_clock_rate * card.memory_bus_width
