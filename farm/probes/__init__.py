"""Every probing method, a file to each. Tensors go in, and frozen probes come out."""
