# Three sizes of one family on the same samples, on a laptop. docs/replication.md has the results.
# Each replica of the largest needs 7 GB of memory.
models:
  - {name: HuggingFaceTB/SmolLM2-1.7B-Instruct, cpus: 1, replicas: 2}
  - {name: HuggingFaceTB/SmolLM2-360M-Instruct, cpus: 1}
  - {name: HuggingFaceTB/SmolLM2-135M-Instruct, cpus: 1}
studies:
  - kind: truth-judgment
    name: snli-160
    dataset: snli
    path: ../data/snli/dev.jsonl
    samples: 160
    methods: [lr, mean-diff, ccs, ccr, lm-head-rescaled]
    intervene: {strengths: [1]}
