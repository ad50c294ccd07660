"""Predictions, residuals, states and simulated data for the rows of a fitted model.

A residual is the randomised quantile P(Y < y) + U·P(Y = y), with U uniform (Dunn and Smyth, 1996),
which is uniform under the model. With latent values, the distribution of Y is conditional on one
draw from p(z | y), which also makes the residuals independent (Waagepetersen, 2006).
"""
