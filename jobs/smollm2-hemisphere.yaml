# A quirky model of world knowledge, on a laptop. docs/replication.md has the results, and says
# what ../data must hold.
models: [HuggingFaceTB/SmolLM2-135M]
studies:
  - kind: quirky
    dataset: hemisphere
    path: ../data/world_cities/worldcities.csv
    finetune: {method: lora, steps: 300, lr: 1.0e-3, alpha: 16, targets: all-linear}
    train_rows: 400
    test_rows: 300
    intervene: false
