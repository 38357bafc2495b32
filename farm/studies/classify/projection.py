"""Each file's vectors on its first two principal components, in deviations of the first."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.decomposition import PCA

from farm.requests import Layer, Tables
from farm.stats.rows import Indices, Rows


@dataclass(frozen=True, eq=False)
class Projector:
    rows: Rows
    position: str
    owners: Indices

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        rows, vectors = self.rows, layer.slices["single"].numpy()
        points = np.zeros((len(vectors), 2))
        # Together, the files' differences from each other would take both components.
        for dataset in rows.frame["dataset"].unique():
            among = np.isin(self.owners, rows.where(dataset=dataset))
            if among.sum() > 2 and vectors[among].std(axis=0).any():
                components = PCA(2, random_state=0).fit_transform(vectors[among])
                points[among] = components / components[:, 0].std()
        pc1, pc2 = (np.bincount(self.owners, axis) / np.bincount(self.owners) for axis in points.T)
        frame = rows.frame.drop("variant", "group_id").with_columns(
            position=pl.lit(self.position), layer=layer.number, pc1=pc1, pc2=pc2
        )
        return {"projections": frame}, None
