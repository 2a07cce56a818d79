"""Finished runs side by side: `joulery compare`, and the history and comparisons that `joulery serve` shows."""
