"""What runs passes through a model: transformers, or vLLM."""
