"""Runs studies that a test has written itself."""

from farm.cluster.jobs import run_studies
from farm.cluster.nodes import Nodes
from farm.cluster.placement import place
from farm.cluster.pools import open_pools
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.reference import CheckPrompts
from farm.models.tokens import Tokenizer
from farm.pipeline.driver import StudyJob
from farm.store.storage import Storage


def run_together(studies, model_folder, store):
    model = Model("m", find_checkpoint(str(model_folder)), "float32")
    placement = place(Nodes(), "m", gpus=None, cpus=None, replicas=None)
    tokenizer = Tokenizer(model.checkpoint)
    check_prompts = CheckPrompts.of(tokenizer.encode(studies[0].prompts), model.checkpoint)
    jobs = [StudyJob(study, model, tokenizer, placement, check_prompts) for study in studies]
    with open_pools() as pools:
        return run_studies(pools, Storage.create(store), "sweep", "{}", jobs)
