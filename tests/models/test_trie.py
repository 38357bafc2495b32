import random

import pytest

from farm.models.passes import Pass
from farm.models.trie import build_trie, in_prefix_order, new_nodes, partition
from farm.prompts import Span


def random_passes(seed):
    generator = random.Random(seed)
    texts = {tuple(generator.choices(range(3), k=generator.randint(1, 9))) for _ in range(60)}
    return in_prefix_order(Pass("", tokens, (Span(0, 1),)) for tokens in texts)


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_has_one_node_for_each_distinct_prefix(seed):
    passes = random_passes(seed)
    tree, paths = build_trie(passes)
    prefixes = {p.tokens[: n + 1] for p in passes for n in range(len(p.tokens))}
    assert len(tree) == sum(new_nodes(passes)) == len(prefixes)
    for forward_pass, path in zip(passes, paths, strict=True):
        assert tuple(tree.tokens[node] for node in path) == forward_pass.tokens
        assert [tree.depths[node] for node in path] == list(range(len(path)))
        assert [node for node in range(len(tree)) if node <= path[-1] < tree.ends[node]] == path


@pytest.mark.parametrize("nodes", [1, 12, 40])
def test_partition_keeps_every_pass_and_the_budget(nodes):
    passes = random_passes(0)
    runs = partition(passes, nodes=nodes, reads=7)
    assert [p for run in runs for p in run] == passes
    for run in runs:
        first = len(run[0].tokens)
        assert sum(new_nodes(run)) <= max(nodes, first + min(first, nodes))
    assert max(map(len, runs)) <= 7
