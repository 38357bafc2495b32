"""Statistics with bootstrap intervals, and the choice of a layer."""
