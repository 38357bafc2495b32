# A base model beside its instruct model, on a laptop. docs/replication.md has the results, and
# says what ../data must hold.
models:
  - {name: HuggingFaceTB/SmolLM2-360M, cpus: 1}
  - {name: HuggingFaceTB/SmolLM2-360M-Instruct, cpus: 1}
studies:
  - &snli
    kind: truth-judgment
    name: snli
    dataset: snli
    path: ../data/snli/dev.jsonl
    samples: 250
    methods: [lr, mean-diff, ccs, ccr, lm-head-rescaled]
    intervene: {strengths: [1]}
  - <<: *snli
    name: entailment-bank
    dataset: entailment-bank
    path: ../data/entailment_bank/task_2
    arc_path: ../data/arc
    intervene: false
  # The paper's form of the probes, and its window of edits. The unedited activations are shared.
  - <<: *snli
    name: snli-as-published
    only: HuggingFaceTB/SmolLM2-360M-Instruct
    scale_free: false
    intervene: {window: paper, strengths: [1]}
    stability: false
