"""The only package that imports Ray: the connection, the actors, the pool and the pipeline."""
