"""What the benchmarks say of their turns."""

import math
import statistics
from collections.abc import Iterable


def summary(values: Iterable[float]) -> str:
    """Give the median and its 95% confidence interval. Below 6 values, their whole range is less sure than that."""
    ordered = sorted(values)
    outside = max(int((len(ordered) + 1) / 2 - 0.98 * math.sqrt(len(ordered))) - 1, 0)
    return f"{statistics.median(ordered):8.2f} ({ordered[outside]:5.2f} to {ordered[-1 - outside]:5.2f})"
