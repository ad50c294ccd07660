"""`auto`'s search for the global maximum of a marginal likelihood."""
