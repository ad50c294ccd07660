"""Readers of users' data, typed columns, and model formulas."""
