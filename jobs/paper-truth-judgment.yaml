# The published set-up of the truth-judgment study, for a cluster:
#
#   ray job submit --working-dir . -- \
#     python jobs/full_sweep.py jobs/paper-truth-judgment.yaml --store /shared/farm
#
# Each replica takes one GPU, and Llama-2-13b needs one of 40 GB. The Llama models are gated, so
# every node needs a Hub token that may read them.
models:
  - meta-llama/Llama-2-7b-hf
  - meta-llama/Llama-2-13b-hf
  # OLMo-7B and its instruct model, in the format that loads without remote code.
  - allenai/OLMo-7B-hf
  - allenai/OLMo-7B-Instruct-hf
studies:
  - kind: truth-judgment
    dataset: [entailment-bank, snli]
    samples: 1250  # about 500 to train and 500 to test
    # The paper's form of the LM head, and the form that gave its tables.
    methods: [lr, mean-diff, ccs, ccr, lm-head, lm-head-rescaled]
    scale_free: false  # The authors' code fits the vectors at their own size.
    # In 40 layers, the paper's window is layers 9 to 15, from layer 14.
    intervene: {window: paper, strengths: [0.5, 1, 2], samples: 500}
    stability: {seeds: 30, steps: [200, 1000]}
