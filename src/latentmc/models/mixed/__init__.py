"""Mixed, time-series and spatial models: a response family combined with a covariance structure.

Row i has the linear predictor ηᵢ = offsetᵢ + xᵢ·β + zᵢ·u, with normal effects u = Λ(θ)·v, as in
Bates, Mächler, Bolker and Walker (2015). The v are called standard effects. The modules, in the
order in which a fit uses them:

    model            the model options
    simulation       a study's covariates, from a built-in design or from a file
    design           formula and table → X, and a `CovarianceTerm` for each random term
    fixed            an orthogonal basis for X, and the pooled fit, which gives the start
    regression       the layout of θ, and the working and natural scales of its entries
    covariance       each term's Λ and prior; `structured` has the AR(1) and spatial terms
    block_structure  the independent blocks, and the partition into inner and outer effects
    problem          the problem that estimators receive; `glm` if there is no random term
    complete         the complete-data log density
    parameter_space  boundaries and restart points
    precision        the Hessian in v, factorised by eliminating the inner effects
    proposal         the conditional mode, and the normal approximation at it
    integration/     importance weights, their derivatives in θ, and conditional variances
    autoregressive   the grid filter's interface to a model with a single AR(1) term
    row_kernels      the other compiled loops over rows and draws
"""
