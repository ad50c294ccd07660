"""The grid filter for a scalar Markov state (Kitagawa, 1987).

The states are discretised on equally spaced nodes, and the recursions of a hidden Markov model sum
over them. For a smooth density the trapezoid rule's error decreases exponentially in 1/step.

    recursion     the forward and backward recursions, for arbitrary weights
    chain         a model at one θ, the adaptation of its grid, and the smoothed distribution
    normal_chain  the weights for a normal state observed through a response family
    tabulated     the weights for a state that is defined only by its log densities
"""
