"""Figures of the examples and theorems of Douc, Cappé, Moulines and Robert."""
