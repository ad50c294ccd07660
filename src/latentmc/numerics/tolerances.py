"""The thresholds that decide when a search terminates and whether its result is reliable.

Distances are in standard errors (SE), so that they are comparable between models.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerances:
    # The conditions for the status `ok`.
    # This distance from the MLE changes a 95% interval's coverage by under 1 percentage point.
    max_distance_to_mle: float = 0.25
    # Below this ESS, the estimated error of a weighted mean has a relative error of 10% or more.
    min_ess: float = 50
    # The same limit for the squared weights, from which MCML estimates its variance.
    min_squared_weight_ess: float = 100
    # MCML's ESS must also suffice this many MCSEs further from φ, since a distant φ biases the
    # estimate towards a θ at which the weights appear balanced.
    mcse_margin: float = 3
    # Above this Pareto k, importance sampling converges impractically slowly (Vehtari et al.,
    # 2024).
    max_pareto_k: float = 0.7
    # Above this ratio of ESS to draws no small set of weights dominates, and the fitted tail index
    # is uninformative: nearly equal weights can have any index.
    balanced_ess_fraction: float = 0.1
    # A search terminates below this ratio of ESS to draws. The ratio then tends to decrease as
    # draws are added, so more draws are rarely worth their cost.
    min_ess_fraction: float = 0.003
    # The target MCSE of a log-likelihood, divided by that of an estimate in SE. At the default
    # tolerance the target is 0.02, about 1% of a likelihood-ratio test's critical difference.
    loglik_error_ratio: float = 2.0

    # The search for the maximum of a marginal likelihood.
    # BFGS on the initial small sample stops at this distance, well within that sample's MCSE.
    coarse_distance: float = 0.03
    # For a deterministic likelihood, a final Newton step this short leaves an error ≤ 10⁻⁴.
    deterministic_distance: float = 1e-3
    # A negligible change in the log-likelihood, equivalent to a distance of 1/40 SE.
    negligible_loglik_change: float = 3e-4
    # The information is recomputed after θ moves this far, which changes it by a few percent.
    information_update_distance: float = 0.1
    # A Newton step up to this length is accepted without checking that the likelihood increases.
    max_unchecked_step: float = 0.5
    # The error that remains with such information, as a fraction of the last Newton step.
    newton_residual_fraction: float = 0.1
    # A longer step on the working scale indicates a small, and hence variable, curvature.
    flat_curvature_step: float = 0.02
    # Draws are added until the MCSE, itself an estimate, is this fraction of the tolerance.
    target_error_fraction: float = 0.9

    # The search for other maxima. A restart stops if its log-likelihood, plus this multiple of its
    # predicted gain, plus this margin, is below the best. The prediction assumes a quadratic, and
    # the margin allows for a start in a flat region.
    predicted_gain_factor: float = 3
    restart_loglik_margin: float = 4
    # A restart within this distance and predicted gain of a known maximum will converge to it.
    same_maximum_distance: float = 1.0
    same_maximum_loglik: float = 0.03
    # A maximum must be this much higher to replace an earlier maximum.
    loglik_tie: float = 0.005
    # A point estimated to be this much higher, whatever its MCSE, makes a maximum unreliable.
    significant_loglik_difference: float = 0.1
    # On the initial small sample, a maximum this far below the best may still be the global one.
    coarse_loglik_margin: float = 0.5

    # Finite-difference steps, in SE given the other parameters. A forward difference is biased by
    # half its step; a second difference needs a longer step to exceed rounding error.
    gradient_step: float = 1e-4
    hessian_step: float = 5e-3
    # For weights that are not smooth in θ, a longer step averages the noise, at a bias of 1%.
    multimodal_hessian_step: float = 0.3

    # The reference MLE, against which other fits are measured.
    # For quadrature, a finer rule must change the MLE and the log-likelihood by less than a tenth
    # of `auto`'s default tolerance.
    reference_quadrature: float = 1e-3
    # For `auto`: lattices are cheap to refine, but a tenth of the MCSE costs 100 times the draws.
    reference_lattices: float = 0.002
    reference_draws: float = 0.01


TOLERANCES = Tolerances()
