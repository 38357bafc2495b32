"""Small made-up source files for the seven datasets that are not generated."""

import csv

from tests.helpers import write_jsonl

CITY = ("city", "lat", "lng", "country", "admin_name", "capital", "population")


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def nli_rows(count=150):
    return [
        {
            "premise": f"Cat {n}.",
            "hypothesis": f"It is {'not ' * (n % 3 == 0)}{n}.",
            "label": n % 2 * 2,
        }
        for n in range(count)
    ]


def write_sources(folder):
    """The keys that rebuild each dataset."""
    cities = [
        (
            f"Town{n}",
            n % 2 * 20 - 10,
            n % 3 - 1.5,
            ["India", "Peru"][n % 5 < 2],
            f"Region{n // 2}",
            ["admin", ""][n % 3 > 0],
            1000 + n * 7919 % 60_000,
        )
        for n in range(160)
    ]
    books = [(f"Book {n}", f"Name{n % 9} Sur{n}", n) for n in range(160)]
    reviews = [(n % 2, "T", f"{['good', 'odd'][n % 3 > 0]} {n}") for n in range(160)]
    questions = [
        {"question": f"Q{n}?", "correct_answer": "x", "support": ["x", "y", "x y", ""][n % 4]}
        | {f"distractor{k}": "y" for k in (1, 2, 3)}
        for n in range(80)
    ]
    (folder / "words.txt").write_text("good\n")
    towns = write_csv(folder / "cities.csv", CITY, cities)
    return {
        **{dataset: {"path": towns} for dataset in ("capitals", "hemisphere", "population")},
        "authors": {
            "path": write_csv(folder / "b.csv", ("title", "authors", "ratings_count"), books)
        },
        "sentiment": {
            "path": write_csv(folder / "reviews.csv", ("label", "title", "content"), reviews),
            "positive_words": folder / "words.txt",
        },
        "sciq": {"path": write_jsonl(folder / "sciq.jsonl", questions)},
        "nli": {"path": write_jsonl(folder / "nli.jsonl", nli_rows())},
    }
