"""Probing objectives and the frozen probes they give. Tensors in, tensors out."""
