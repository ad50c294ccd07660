"""Models with a finite hidden state: normal mixtures and hidden Markov models."""
