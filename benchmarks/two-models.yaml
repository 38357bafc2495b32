# The demo's study on two models, to run with Ray and without.
models: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]
studies:
  - kind: truth-judgment
    dataset: geography
    samples: 600
