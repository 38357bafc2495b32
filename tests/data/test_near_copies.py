import csv
import random
from collections import Counter
from itertools import combinations
from math import log2

import pytest

from farm.data.groups import GroupMember, assign_splits
from farm.data.near_copies import near_copies
from farm.data.sketches import compare, sketch
from farm.data.splits import split_of
from tests.data.copies import COPIES, passage, words

TRIPLES = [[n, n + 1, n + 2] for n in range(0, 300, 3)]


@pytest.fixture
def rng():
    return random.Random(0)


@pytest.fixture
def originals(rng):
    return [passage(rng) for _ in range(100)]


def triples(rng, originals, kind="typos"):
    return [copy for text in originals for copy in (text, f"{text}!", COPIES[kind](rng, text))]


def test_sketches_estimate_the_weighted_jaccard_similarity(rng, originals):
    texts = triples(rng, originals[:20], "word")
    shingles = [{f" {text} "[n : n + 5] for n in range(len(text) - 2)} for text in texts]
    counts = Counter(shingle for own in shingles for shingle in own)
    weight = {
        shingle: int(1 + 8 * log2(12 / max(n, 4))) for shingle, n in counts.items() if n <= 12
    }
    for (a, left), (b, right) in combinations(zip(shingles, sketch(texts, 12), strict=True), 2):
        both, either = (sum(weight.get(shingle, 0) for shingle in own) for own in (a & b, a | b))
        assert compare(left[None], right[None])[1] == pytest.approx(both / either, abs=0.12)


@pytest.mark.parametrize("kind", COPIES)
def test_each_kind_of_copy_is_found(rng, originals, kind):
    assert near_copies(triples(rng, originals, kind)) == TRIPLES


def test_copies_are_found_in_a_script_without_spaces(rng):
    signs = [chr(0x4E00 + n) for n in range(500)]
    originals = ["".join(rng.choices(signs, k=60)) for _ in range(100)]
    assert near_copies(triples(rng, originals)) == TRIPLES


@pytest.mark.parametrize("systems", [1, 4, 25])
def test_long_system_prompts_join_nothing_and_hide_nothing(rng, systems):
    prompts = [words(rng, 400) for _ in range(systems)]
    texts = [f"system: {prompts[n % systems]}\nuser: {passage(rng)}" for n in range(1000)]
    assert near_copies([*texts, f"{texts[7]} Thanks."]) == [[7, 1000]]


@pytest.mark.parametrize("texts", [[], ["a"], ["", "a", "\ud800"], ["Same text", "same  text"]])
def test_a_few_short_texts_have_no_copies(texts):
    assert near_copies(texts) == []


def test_templated_files_keep_many_small_groups(real_data):
    for path in (real_data / "true_false").glob("*.csv"):
        rows = csv.DictReader(path.read_text().splitlines())
        placed = assign_splits([GroupMember("", row["statement"]) for row in rows], [])
        sizes = Counter(place.group for place in placed)
        assert len(sizes) > len(placed) / 2
        assert max(sizes.values()) < 0.03 * len(placed)


def test_the_order_of_rows_changes_nothing(rng, originals):
    members = [GroupMember("", text) for text in triples(rng, originals)]
    rng.shuffle(members)
    fitted, tested = members[:200], members[200:]
    placed = assign_splits(fitted, tested)
    assert assign_splits(fitted[::-1], tested[::-1]) == [*placed[199::-1], *placed[:199:-1]]
    assert assign_splits(fitted, []) == placed[:200]


def test_a_row_without_a_copy_is_placed_by_its_text_alone(rng, originals):
    members = [GroupMember("", text) for text in [*originals[:50], *triples(rng, originals[50:])]]
    for member, place in zip(members[:50], assign_splits(members, []), strict=False):
        group = member.links[0][1]
        assert place == (group, split_of(group, train=0.6, validation=0.2), False, False)


def test_the_users_splits_hold_and_copies_within_them_are_joined(rng, originals):
    texts = triples(rng, originals)
    members = [GroupMember("", t, None, "train" if n % 3 else "test") for n, t in enumerate(texts)]
    placed = assign_splits(members, [])
    for held_out, first, second in zip(placed[::3], placed[1::3], placed[2::3], strict=True):
        assert first == second
        assert (held_out.split, held_out.has_copy_in_training) == ("test", first.split == "train")
    assert {place.split for place in placed[1::3]} == {"train", "validation"}


def test_the_users_groups_are_never_merged_and_a_row_without_one_joins_them(rng, originals):
    texts = triples(rng, originals)
    members = [GroupMember("", t, f"g{n:03}" if n % 3 else None) for n, t in enumerate(texts)]
    groups = [place.group for place in assign_splits(members, [])]
    assert groups == [f"g{n if n % 3 else n + 1:03}" for n in range(300)]


@pytest.mark.parametrize("named", ["", "fitted", "tested", "fitted tested"])
def test_a_test_files_copy_takes_the_split_of_its_original(rng, originals, named):
    fitted = [GroupMember("", t, t if "fitted" in named else None) for t in originals]
    copies = [COPIES["word"](rng, text) for text in originals]
    tested = [GroupMember("", t, t if "tested" in named else None) for t in copies]
    placed = assign_splits(fitted, tested)
    for original, copy in zip(placed[:100], placed[100:], strict=True):
        if named == "fitted tested":
            assert (copy.split, copy.has_copy_in_training) == ("test", original.split == "train")
        else:
            assert (copy.split, copy.has_copy_in_training) == (original.split, False)
