"""Fitting one data set, from Python, the command line or the workflow."""
