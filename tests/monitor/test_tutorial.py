"""The monitoring tutorial, as written, but on a tiny model and some of its rows."""

import shlex
from itertools import islice

import polars as pl
import pytest

from farm.cluster.connection import embedded
from tests import tiny
from tests.helpers import ROOT

FILES = {"high_stakes_prompts.jsonl": 200, "high_stakes_tool_chats.jsonl": 160}


@pytest.mark.slow
def test_from_prompts_to_a_watched_generation(real_data, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_STORE", str(tmp_path / "store"))
    for name, count in FILES.items():
        lines = sorted((real_data / "monitoring" / name).read_text().split("\n")[:-1], key=len)
        (tmp_path / name).write_text("\n".join(islice(lines, count)))
    model = tiny.save(tmp_path / "model", tiny.network(max_position_embeddings=4096))
    page = (ROOT / "docs/monitoring.md").read_text().partition("\n## The methods")[0]
    blocks = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).split("```")[1::2]
    names = {}
    with embedded(num_cpus=2, num_gpus=0):
        for language, code in (block.split("\n", 1) for block in blocks):
            if language == "python":
                exec(code, names)
            for line in code.splitlines() if language == "sh" else ():
                assert cli(*shlex.split(line)[1:]).status == 0, line
    scored = pl.read_parquet("scores/*.parquet")
    assert (len(scored), scored["score"].null_count()) == (80, 0)
    assert names["watch"].flagged.shape == (2,)
    assert "<span title=" in (tmp_path / "chats.html").read_text()
