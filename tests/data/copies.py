"""Made-up texts, and ways to nearly copy them."""

import random
from itertools import accumulate

_letters = random.Random(0)
WORDS = [
    "".join(_letters.choices("etaoinshrdlucmfw", k=_letters.randint(2, 9))) for _ in range(3000)
]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def words(rng, count):
    return " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=count))


def passage(rng):
    return ". ".join(words(rng, rng.randint(5, 9)) for _ in range(3))


def _typos(rng, text):
    for _ in range(2):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", "x", "q" + text[at]]) + text[at + 1 :]
    return text


def _changed_word(rng, text):
    parts = text.split()
    parts[rng.randrange(len(parts))] = rng.choice(WORDS)
    return " ".join(parts)


COPIES = {
    "typos": _typos,
    "word": _changed_word,
    "prefix": lambda rng, text: f"{words(rng, 5)}: {text}",
    "suffix": lambda rng, text: f"{text} ({words(rng, 5)})",
    "reordered": lambda rng, text: ". ".join(rng.sample(text.split(". "), 3)),
}
