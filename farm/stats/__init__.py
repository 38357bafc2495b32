"""The one evaluation: rows, metrics, intervals, the choice of layer and the result tables."""
