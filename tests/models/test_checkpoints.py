import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig

from farm.errors import FarmError
from farm.models.checkpoints import find_checkpoint
from farm.models.model import Model
from farm.models.network import load_network
from tests import tiny


def test_a_folder_is_known_by_its_weights_and_not_its_path(tmp_path):
    def commit(name, seed):
        return find_checkpoint(str(tiny.save(tmp_path / name, tiny.network(seed=seed)))).commit

    assert commit("here", 0) == commit("there", 0) != commit("here", 1)


def test_an_encoder_is_refused(tmp_path):
    BertConfig().save_pretrained(tmp_path)
    with pytest.raises(FarmError, match="is a bert model"):
        find_checkpoint(str(tmp_path))


def test_missing_weights_are_not_made_up(tmp_path):
    file = tiny.save(tmp_path) / "model.safetensors"
    weights = load_file(file)
    del weights["lm_head.weight"]
    save_file({name: each.clone() for name, each in weights.items()}, file, {"format": "pt"})
    with pytest.raises(FarmError, match=r"lacks the weights lm_head\.weight"):
        load_network(Model("m", find_checkpoint(str(tmp_path)), "float32"), torch.device("cpu"))
