"""Labelling images on a Ray cluster, into a folder of Parquet files."""
