"""Faults to plant in vLLM's Llama."""


def leave_unreduced(block):
    """As in DeepSeek-V3.2, the next block sums this one's output, so the model stays right."""
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.models.llama import LlamaModel

    build = LlamaModel.__init__

    def init(self, **keys):
        build(self, **keys)
        self.layers[block].mlp.down_proj.reduce_results = False
        self.layers[block + 1].input_layernorm.register_forward_pre_hook(
            lambda _, args: (tensor_model_parallel_all_reduce(args[0]), *args[1:])
        )

    LlamaModel.__init__ = init
