"""Each file's vectors on its first two principal components, in deviations of the first."""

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
        points = np.zeros((len(vectors), 2))
        # Together, the files' differences from each other would take both components.
        for dataset in np.unique(rows.datasets):
            among = (rows.datasets == dataset)[self.owners]
            if among.sum() > 2 and vectors[among].std(axis=0).any():
                found = PCA(2, random_state=0).fit_transform(vectors[among])
                points[among] = found / found[:, 0].std()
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
