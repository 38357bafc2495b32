"""Each file's vectors on its first two principal components, in deviations of the first."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.decomposition import PCA

from farm.requests import Layer, Tables
from farm.stats.rows import Rows


@dataclass(frozen=True, eq=False)
class Projector:
    rows: Rows
    position: str

    def __call__(self, layer: Layer) -> tuple[Tables, None]:
        rows, vectors = self.rows, layer.row_means("single").numpy()
        points = np.zeros((len(vectors), 2))
        # Together, the files' differences from each other would take both components.
        for dataset in rows.frame["dataset"].unique():
            among = rows.where(dataset=dataset)
            if len(among) > 2 and vectors[among].std(axis=0).any():
                components = PCA(2, random_state=0).fit_transform(vectors[among])
                points[among] = components / components[:, 0].std()
        pc1, pc2 = points.T
        frame = rows.frame.drop("variant", "group_id").with_columns(
            position=pl.lit(self.position), layer=layer.number, pc1=pc1, pc2=pc2
        )
        return {"projections": frame}, None
