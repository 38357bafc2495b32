# What `farm run` runs when it is given no file.
name: demo
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
studies:
  - kind: truth-judgment
    dataset: geography
    samples: 400
    intervene: {strengths: [1]}
