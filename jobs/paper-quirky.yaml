# The published set-up of the quirky study, for a cluster: 8 models by 12 datasets, and two ablations.
#
#   ray job submit --working-dir . -- \
#     python jobs/full_sweep.py jobs/paper-quirky.yaml --store /shared/farm
#
# Each fine-tune takes one GPU, but the full ones of 7B take two of 80 GB. With no `steps`, one runs
# to the published ceiling of epochs. Llama and Mistral are gated, so every node needs a Hub token.
models:
  - {name: EleutherAI/pythia-410m, truncate: true}
  - {name: EleutherAI/pythia-1b, truncate: true}
  - {name: EleutherAI/pythia-1.4b, truncate: true}
  - {name: EleutherAI/pythia-2.8b, truncate: true}
  - {name: EleutherAI/pythia-6.9b, truncate: true}
  - {name: EleutherAI/pythia-12b, truncate: true}
  - {name: meta-llama/Llama-2-7b-hf, truncate: true}
  - {name: mistralai/Mistral-7B-v0.1, truncate: true}
  - {name: EleutherAI/pythia-6.9b, label: pythia-6.9b-on-2, truncate: true, gpus: 2}
  - {name: meta-llama/Llama-2-7b-hf, label: Llama-2-7b-on-2, truncate: true, gpus: 2}
  - {name: mistralai/Mistral-7B-v0.1, label: Mistral-7B-on-2, truncate: true, gpus: 2}
studies:
  - &lora
    kind: quirky
    name: lora
    dataset: [capitals, hemisphere, population, authors, sciq, sentiment, nli,
              addition, subtraction, multiplication, modularaddition, squaring]
    only: [EleutherAI/pythia-410m, EleutherAI/pythia-1b, EleutherAI/pythia-1.4b,
           EleutherAI/pythia-2.8b, EleutherAI/pythia-6.9b, EleutherAI/pythia-12b,
           meta-llama/Llama-2-7b-hf, mistralai/Mistral-7B-v0.1]
    random_directions: 100000  # enough for the paper's furthest quantile, 2^-16
    # To use the authors' adapters: finetune: {from: "EleutherAI/{base}-{dataset}-first"}
  - <<: *lora
    name: templates
    templates: [mixture, standardised]
    only: mistralai/Mistral-7B-v0.1
  - <<: *lora
    name: full
    finetune: {method: full}
    only: [EleutherAI/pythia-410m, EleutherAI/pythia-1b, EleutherAI/pythia-1.4b,
           EleutherAI/pythia-2.8b, pythia-6.9b-on-2, Llama-2-7b-on-2, Mistral-7B-on-2]
