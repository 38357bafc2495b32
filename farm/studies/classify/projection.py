"""A layer's vectors on the first two principal components of its training rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.decomposition import PCA

from farm.requests import Layer, Tables
from farm.studies.classify.sets import Indices, Rows


@dataclass(frozen=True, eq=False)
class Projector:
    rows: Rows
    position: str
    owners: Indices

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        rows, vectors = self.rows, layer.slices["single"].numpy()
        train = np.isin(self.owners, rows.where(rows.widest, "train"))
        points = PCA(2, random_state=0).fit(vectors[train]).transform(vectors)
        first, second = (
            np.bincount(self.owners, each) / np.bincount(self.owners) for each in points.T
        )
        frame = pl.DataFrame(
            {
                "position": self.position,
                "layer": layer.number,
                "dataset": rows.datasets,
                "example_id": rows.example_ids,
                "split": rows.splits,
                "label": rows.labels.astype(int),
                "pc1": first,
                "pc2": second,
            }
        )
        return {"projections": frame}, None
