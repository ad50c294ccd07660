# The caption of each figure and table in the report. Parentheses in tables contain Monte Carlo standard
# errors, and error bars in figures span two of them. docs/results.md defines the notation.
claims: >-
  Each statement and our measurement, with its Monte Carlo standard error in parentheses. A claim agrees only
  if the measurement ± 4 such errors lies inside the claimed range, and differs only if it lies outside. The control is
  a case in which the statement should be false. A control at the edge of the range is undecided, and a control that
  agrees makes the claim undecided. MCML on the Gaussian model and the mixture represents any sample of over
  1,024 draws by weighted points (a collapsed sample).
summary: >-
  One row for each grid cell and parameter: the count of each status, then the error from the MLE
  and from the truth, over every finite estimate. "reference" is the method that computed the MLE. "accuracy" is the
  median |estimate − MLE| in standard errors.
performance: >-
  The performance measures of Morris, White and Crowther, over every finite estimate. "rejection" is the rejection rate
  of the 5% Wald test of 0. A boundary estimate is included: its interval has zero width, and it never rejects.
errors: The median and quartiles of the error. It is measured from the truth on fresh data, and otherwise from the MLE.
accuracy: >-
  On fresh data, the root mean squared error. Otherwise the median distance from the MLE, for which
  a slope of −½ against the number of draws s is the usual Monte Carlo rate.
nested_loop: >-
  Every scenario from left to right; the step lines show each scenario's settings. Bands span two Monte Carlo errors. The
  grey lines mark zero bias, 95% coverage and 5% rejection.
lollipop: Each line runs from a measure's nominal value, or from 0, to its estimate. Ticks mark two Monte Carlo errors.
zipper: >-
  Each replicate's 95% interval relative to the truth, with the least accurate at the top. With nominal coverage, the
  intervals that miss the truth begin at the dotted line. Misses on one side indicate bias. Black dots are boundary estimates.
figure1: >-
  The box plots of √s(estimate − MLE) approach the limit of Theorem 2 (black) as the number of draws s grows.
  Convergence is slower for a larger sample size n.
figure2: >-
  With few draws the estimate is biased towards φ, the parameter value at which they are drawn. Rare maxima far from
  the MLE raise the mean above the median.
asymptotics: The Monte Carlo variance Γ of Theorem 2 and the quartiles that it implies, from equations 6 and 7.
sem_against_mcml: >-
  The iterates of stochastic EM (SEM) follow the paper's AR(1) process. Their average is more accurate than MCML
  with the same number of draws.
sem_law: The mean and variance of SEM's iterates about the MLE, and the values from Section 3.3.
efficiency: >-
  The distribution of √n(estimate − θ*), in standard deviations of the MLE. An efficient estimator has mean 0,
  mean square 1 and 95% of its values inside the limits.
gamma: The exact Monte Carlo variance Γ of equation 20 over data sets, and the expressions of Theorems 3 and 6.
gamma_growth: From a fixed φ, log Γ increases linearly in n with slope δ, above the Kullback lower bound.
phase_diagram: >-
  The error with s = exp(nγ) draws. It decreases with n if γ is large enough, and otherwise increases. In both
  models the threshold is near the Kullback divergence, about δ/2, which is below the condition γ > δ of Theorem 4.
normality: >-
  With γ > δ the estimates have the normal distribution of Theorem 5. For γ between δ/2 and δ the centre is normal, but the
  tail furthest from φ is not. Below δ/2 the estimates are biased.
converging_starts: >-
  Starts φ_n = θ* + c/n^α. Left: nΓ is bounded only for α ≥ ½. Right: any φ_n that converges to θ* gives a consistent
  estimate, even with one draw.
headline: >-
  Above: the draws required for a fixed accuracy, on fresh data. Exponential growth is a straight line on these axes.
  Dotted lines are the planner's predictions. Below: the error from the true value θ*. With a fixed number of draws it stops
  decreasing for a fixed φ. It keeps decreasing for φ_n (Theorem 7), and with s = exp(nγ) (Theorems 4 and 5). It can be below
  the MLE's asymptotic error (black line), because with too few draws the estimate stays near a start that is near
  θ*. Hollow points use collapsed samples: a few thousand weighted points that represent s draws without generating them.
random_starts: >-
  From θ* + c/√n or a pilot estimate, the median number of required draws is constant in n, but the number varies over
  many orders of magnitude between data sets.
far_maxima: >-
  Rare maxima far from the MLE make the mean squared error many times Γ/s. The value implied by the median error
  approaches Γ/s from below, more slowly for the larger n.
budget: The required draws that the planner predicts, as log₁₀. Theorem 2 alone overestimates very large values.
need: The measured and predicted numbers of required draws, as log₁₀.
tails: MCML's mean squared error, and the value implied by its median error, both divided by Γ/s.
half_delta: >-
  Numerical evidence: as n grows, the median error approaches a limit that reaches zero at γ = δ/2,
  below the condition γ > δ of Theorem 4.
error_limit: The median error with s = exp(nγ) draws, and its conjectured limit.
same_data_starts: >-
  Numerical evidence: starts computed from the same data perform as well as the theory predicts for independent
  starts. A pilot start shifts the estimate towards the MLE of a second data set, which lowers its squared error.
about: The fitted model and the status of the fit.
estimates: The estimates, their standard errors, and their Monte Carlo standard errors.
intervals: Each estimate with its 95% interval. Wald intervals are symmetric on an unbounded transformed scale.
effects: The random effects with their conditional standard deviations, the state probabilities, or the volatility.
residuals: >-
  Quantile residuals are uniform under the true model. Left: they should lie mostly within the band. Right: their
  quartiles should follow the grey lines.
diagnostics: >-
  The trace of each parameter, which should have converged. If the fit used draws, also the effective
  sample size of each block of latent values.
wald_and_profile: >-
  Wald intervals and tests (hollow), and those from the profile likelihood (filled). The grey lines are the
  nominal rates.
comparison: >-
  One row for each grid cell. "error" and "median_error" are the root mean square and the median, over replicates,
  of the largest distance of any parameter from the MLE, in standard errors. "near" is the fraction of fits within 0.25
  standard errors, and "closer" the fraction that end nearer to the MLE than they started. "covered" is the coverage of the
  method's own 95% Monte Carlo interval, and "variance" is the sum of the estimates' variances.
leaderboard: >-
  The algorithms in order of their median error at each budget of draws. CPU times vary between runs.
by_dimension: >-
  The cost of one EM update of a given accuracy. Exact rejection sampling needs exponentially more candidates as the dimension
  grows. Empirical-supremum rejection, whose early draws are inexact, needs a few times more. The cost of importance sampling
  and Markov chains barely changes.
update_variance: The variance of one EM update with equal numbers of draws. Lower values, to the left, are better.
by_budget: >-
  With a fixed sample size the error stops decreasing. It keeps decreasing under the rules that increase the size, except
  Levine and Casella's. Rules that exhaust the budget in few iterations have a higher error. We cap
  each chain of Levine and Fan's rule at 5% of the budget.
by_model: >-
  Step sizes of 1/t stall far from the MLE when much information is missing. Large steps give a higher variance
  when little is missing.
iterations: >-
  All M-steps reach the same maximum. ECME and Jamshidian and Jennrich's accelerations need fewer iterations.
early_stops: >-
  When EM converges slowly, the published tolerances often stop it far from the MLE. SAEM with steps of 1/t stalls. The
  rule based on the change in Q mistakes this for convergence, and the long-range rule correctly never stops.
best_mode: >-
  How often each search ends within 0.25 standard errors of the global maximum, from a start near a local maximum.
  All Monte Carlo methods have the same budget.
by_length: >-
  The importance weights of one large block degenerate as the series grows, under every sampler, even at φ =
  θ*. The cause is the proposal distribution, not the effect in Theorem 3. Danielsson and Richard's sampler degenerates last.
ranking: >-
  The cost of a median error of 0.25 standard errors in the least accurate parameter, with 95% bootstrap intervals over
  data sets. A line that extends past the largest cost tested is unbounded at that end. Times vary between runs.
  Annealing and the genetic search also use the exact likelihood, which costs no draws. Where the table
  "leaderboard" lists auto as the reference, the rank of auto is no evidence of its accuracy.
cost: >-
  The draws and CPU seconds beyond which the median error of the least accurate parameter stays within the target accuracy,
  interpolated between budgets, with 95% bootstrap intervals over data sets. "inf" means that no budget
  was sufficient, and "at_most" that the smallest one was.
trust: >-
  The fraction of fits within 0.25 standard errors of the MLE, and the coverage of the method's own 95% Monte Carlo
  interval, over all models and budgets. Rows are split by whether the status is trusted (ok or boundary).
own_errors: >-
  Left: how well the status predicts accuracy. An EM variant's status comes from its measured distance to the maximum, so
  it is correct by construction; auto, MCML and Lee's estimator derive theirs from their own draws. Right: an EM
  run's own error estimate omits the remaining bias from its start, and so its intervals undercover.
convergence: >-
  The median error against the budget. A slope of −½ is the usual Monte Carlo rate, and a horizontal line indicates an error
  that more draws do not remove.
ascents: >-
  One EM update from near the MLE, where the log-likelihood increase is small relative to the Monte Carlo error. The ascent
  rule increases the likelihood more reliably, but uses more draws.
final_errors: >-
  The error after twelve iterations. All rows use the same sample size except the last, which is a control. The quasi-Newton
  acceleration QN2 uses differences of noisy steps.
direct_contrast: >-
  Above: the draws required for a fixed accuracy, on fresh data, without collapsed samples. An arrow marks a requirement beyond the
  largest number tested. The planner's predictions (dotted) are imprecise at so few draws. Below: the error from θ* with
  one draw, and the MLE's asymptotic error. The study's claims use a larger n.
