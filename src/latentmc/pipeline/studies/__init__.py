"""Simulation studies, in the order settings → grids → design → plan → job → aggregate."""
