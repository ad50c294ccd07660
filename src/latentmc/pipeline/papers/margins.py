"""The equivalence margins of claims, each derived from a statement's meaning and not from results.

All claims of one kind use the same margin, so that no margin can be tuned to one estimate.
"""

# For a mean, a rate or a dispersion: 10% of the stated value.
RELATIVE = 0.1
# For a variance: equivalent to 10% of the standard deviation.
VARIANCE = 2 * RELATIVE
# For an error that tends to 0: 10% of its natural unit. A bias of 0.1 SE changes the coverage of a
# 95% interval by 0.1 percentage points.
NEGLIGIBLE = 0.1
# For a 95% coverage: the effect of a 10% change in the standard error.
COVERAGE = 0.02
# For "bounded": the exponent of growth in n. Multiplying n by 16 at most doubles the quantity.
MAX_BOUNDED_EXPONENT = 0.25
# For "linear": the ratio of the slopes of a curve's two halves. For log n, and so for any
# polynomial on a log scale, that ratio is at least 2 once n spans a factor of 6.
MAX_SLOPE_RATIO = 1.5
# For "exponential": half the Kullback divergence, the minimum limiting rate from a fixed φ.
EXPONENTIAL_RATE_THRESHOLD = 0.5
# For the paper's simulated bias: its rounding error plus three MCSEs of its 500 runs.
PUBLISHED_BIAS = 0.005
