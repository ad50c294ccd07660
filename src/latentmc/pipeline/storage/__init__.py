"""Parquet and text formats, atomic writes and source hashes."""
