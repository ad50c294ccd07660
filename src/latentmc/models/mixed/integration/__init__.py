"""Importance weights of a latent Gaussian model, with the inner effects integrated out."""
