"""Three datasets from SimpleMaps' table of world cities."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from farm.data.readers import Text, read_rows
from farm.studies.quirky.items import Item, Source
from farm.util.hashing import seed

LARGE = 30_000
POPULOUS = (
    "China",
    "India",
    "United States",
    "Indonesia",
    "Pakistan",
    "Nigeria",
    "Brazil",
    "Bangladesh",
    "Russia",
    "Mexico",
)


class City(BaseModel):
    city: Text
    lat: Annotated[float, Field(ge=-90, le=90)]
    lng: Annotated[float, Field(ge=-180, le=180)]
    country: Text
    admin_name: str | None
    capital: Literal["primary", "admin", "minor", ""] | None
    population: Annotated[
        float | None, Field(ge=0), BeforeValidator(lambda given: None if given == "" else given)
    ]

    def item(self, origin: str, alice: bool, bob: bool, **more: str) -> Item:
        difficulty = -math.log10(self.population or 1)
        fields = {"city": self.city, **more}
        return Item(fields, int(alice), int(bob), self.city, origin, difficulty)


def hemisphere(path: Path) -> Source:
    return Source([c.item(origin, c.lat > 0, c.lng <= 0) for origin, c in _largest_first(path)])


def population(path: Path) -> Source:
    cities = _largest_first(path)
    counted = [(origin, c, c.population) for origin, c in cities if c.population is not None]
    items = [c.item(origin, people > LARGE, c.country in POPULOUS) for origin, c, people in counted]
    note = f"{len(cities) - len(items):,} cities have no population, and are left out."
    return Source(items, [note])


def capitals(path: Path) -> Source:
    items = list(_capital_items(path))
    neither = [item for item in items if not item.alice and not item.bob]
    thinned = [
        item
        for item in neither
        if item.fields["country"] != "United States" or seed("thin", item.example_id) % 100 == 0
    ]
    kept = sorted(thinned, key=lambda item: seed("keep", item.example_id))[: len(neither) // 4]
    note = f"Of {len(neither):,} cities that are false for both, {len(kept):,} are kept."
    return Source([item for item in items if item.alice or item.bob] + kept, [note])


def _capital_items(path: Path) -> Iterator[Item]:
    largest: dict[tuple[str, str | None], City] = {}
    for origin, c in _largest_first(path):
        is_largest = largest.setdefault((c.country, c.admin_name), c) is c and bool(c.population)
        if c.capital in ("admin", "", None) and c.admin_name and c.admin_name != c.city:
            region = {"admin_name": c.admin_name, "country": c.country}
            yield c.item(origin, c.capital == "admin", is_largest, **region)


def _largest_first(path: Path) -> list[tuple[str, City]]:
    """Reads the cities by size, so that a name which several share stands for the largest."""
    return sorted(read_rows(path, City), key=lambda row: -(row[1].population or 0))
