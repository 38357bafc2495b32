"""Scores files of any size into a folder of Parquet parts. Nothing here knows of Ray."""
