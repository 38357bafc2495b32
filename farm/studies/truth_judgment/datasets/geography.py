"""Which continent a city is in, given its country. Built from GeoNames, with no download."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from farm.studies.truth_judgment.samples import Sample, Source, Wording, group_split
from farm.util.hashing import seed

STATEMENT = 'The statement "{}" is'
WORDING = Wording(premise=STATEMENT, other_premise=STATEMENT, hypothesis=STATEMENT)

# Derived from GeoNames (CC BY 4.0) by tools/derive_cities.py.
CITIES = Path(__file__).with_name("cities.parquet")


@dataclass(frozen=True)
class City:
    name: str
    country: str
    continent: str

    @property
    def premise(self) -> str:
        return f"{self.name} is a city in {self.country}."


def load(count: int) -> Source:
    cities = _cities()
    return Source(WORDING, list(islice(_samples(cities), count)))


def _samples(cities: list[City]) -> Iterator[Sample]:
    for city, wrong in _with_wrong_continents(cities):
        generator = random.Random(seed("unrelated", city.name))
        while (other := generator.choice(cities)).country == city.country:
            pass
        for label, continent in [(1, city.continent), (0, wrong)]:
            yield Sample(
                example_id=f"{city.name}/{continent}",
                group_id=city.country,
                label=label,
                origin=f"geography, {city.name}",
                opening="",
                premises=[city.premise],
                unrelated=[other.premise],
                hypothesis=f"{city.name} is in {continent}.",
                extra={"city": city.name, "country": city.country, "continent": continent},
            )


def _with_wrong_continents(cities: list[City]) -> Iterator[tuple[City, str]]:
    """Two cities of a split trade continents, so a continent is wrong as often as it is true."""
    waiting: dict[str, list[City]] = defaultdict(list)
    for city in cities:
        queue = waiting[group_split(city.country)]
        if queue and queue[0].continent != city.continent:
            partner = queue.pop(0)
            yield partner, city.continent
            yield city, partner.continent
        else:
            queue.append(city)


def _cities() -> list[City]:
    """One from each country in turn, so that a few large ones do not make up the sample."""
    return [City(*row) for row in pl.read_parquet(CITIES.read_bytes()).iter_rows()]
