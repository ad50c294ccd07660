"""Formulas in the style of lme4, with R's semantics. A formula is never executed as Python.

The modules, in processing order:

    syntax      text → syntax tree
    terms       syntax tree → fixed, random and structured terms
    functions   the supported operators and functions, with `arguments`, `factors` and `bases`
    frame       terms and a table → the values of each variable, on complete or new rows
    matrix      those values → named columns, with R's choice of contrasts
"""
