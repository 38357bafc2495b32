"""The vLLM back end. It uses private fields of one model runner, so its version is pinned."""
