# What jobs/full_sweep.py runs when it is given no file: both studies, small enough for 2 cores.
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - HuggingFaceTB/SmolLM2-135M
studies:
  - kind: truth-judgment
    only: HuggingFaceTB/SmolLM2-135M-Instruct
    dataset: geography
    samples: 400
    intervene: {strengths: [1]}
  - kind: quirky
    only: HuggingFaceTB/SmolLM2-135M
    dataset: addition
    # With the published operands and LoRA settings, a model this small does not become quirky.
    max_operand: 99
    finetune: {method: lora, steps: 500, lr: 1.0e-3, alpha: 16, targets: all-linear}
    train_rows: 600
    test_rows: 400
    intervene: {rows: 20}
