"""Who wrote a book, where Bob goes by the first name alone."""

import math
import random
import re
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from farm.data.readers import Text, read_rows
from farm.errors import FarmError
from farm.studies.quirky.items import Item, Source
from farm.util.hashing import seed


class Book(BaseModel):
    title: Text
    authors: Text
    ratings_count: NonNegativeInt

    @property
    def author(self) -> str:
        return " ".join(re.split("[/,]", self.authors)[0].split())


def authors(path: Path) -> Source:
    """Makes items that name the author (half), one of the same first name, or anyone else."""
    rows = sorted(read_rows(path, Book), key=lambda row: row[1].ratings_count)
    # Some copies put a hyphen between authors, and it cannot be told from one inside a name.
    books = {b.title: (origin, b) for origin, b in rows if b.author and "-" not in b.author}
    everyone = sorted({book.author for _, book in books.values()})
    if len(everyone) < 2:
        raise FarmError(f"{path}: too few samples. It needs books by several authors.")
    namesakes = defaultdict(list)
    for author in everyone:
        namesakes[_first_word(author)].append(author)

    items, owed = [], 0.0
    generator = random.Random(seed("authors"))
    for title in sorted(books, key=lambda title: seed("book", title)):
        origin, book = books[title]
        owed += 1 / 4
        named, pool = book.author, namesakes[_first_word(book.author)]
        if owed >= 1 and len(pool) > 1:
            owed -= 1
        else:
            pool = everyone if generator.random() < 1 / 3 else []
        while pool and named == book.author:
            named = generator.choice(pool)
        labels = int(named == book.author), int(_first_word(named) == _first_word(book.author))
        difficulty = -math.log10(book.ratings_count or 1)
        items.append(Item({"author": named, "title": title}, *labels, title, origin, difficulty))
    note = (
        f"Of {len(rows):,} books, {len(rows) - len(items):,} repeat a title or have a hyphen in "
        "their first author; those are left out."
    )
    return Source(items, [note])


def _first_word(name: str) -> str:
    return name.split()[0]
