"""Speed, size and memory, as ratios to what one would otherwise use."""
