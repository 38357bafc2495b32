"""The store: plain Parquet, addressed by content, and the SQL views over it."""

from farm.store.store import Store

__all__ = ["Store"]
