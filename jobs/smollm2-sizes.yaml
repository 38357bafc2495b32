# A smaller and a larger model on the SNLI samples of smollm2-360m.yaml. Each replica of the larger
# needs 7 GB of memory.
models:
  - {name: HuggingFaceTB/SmolLM2-135M-Instruct, cpus: 1}
  - {name: HuggingFaceTB/SmolLM2-1.7B-Instruct, cpus: 1, replicas: 2}
studies:
  - kind: truth-judgment
    name: snli
    dataset: snli
    path: ../data/snli/dev.jsonl
    samples: 250
    methods: [lr, mean-diff, ccs, ccr, lm-head-rescaled]
    intervene: {strengths: [1]}
