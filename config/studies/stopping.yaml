title: "Jank 3.4: how often each rule stops early"
model: {name: gaussian, rho: 0.9747, label: 95% missing}
truth: {theta: 1.0}
replicates: 60
jobs_by: []
grid:
  n: [120]
  s: [1e6]
  phi: [{from: mle, offset: -0.3}]
  algorithm:
    - &rule {name: booth_hobert, size: 20, iteration: {name: relative_change, scale: value, tolerance: 0.002, times: 1},
             label: 1 small change}
    - {<<: *rule, times: 3, label: 3 small changes}
    - {name: booth_hobert, size: 20, label: 3 changes small in SE}
    - {<<: *rule, iteration: q_difference, label: Q difference}
    - {<<: *rule, iteration: gradient, label: Gu–Zhu gradient}
    - {<<: *rule, amount: fixed, iteration: chan_ledolter, label: Chan–Ledolter}
    - {<<: *rule, iteration: budget, label: no rule}
    - &stalling {name: saem, size: 50, warm_up: 0, step_power: 1, average: false, most_iterations: 400,
                 iteration: q_difference, label: "SAEM, Q difference"}
    - {<<: *stalling, iteration: long_range, label: "SAEM, long range"}
    # Three controls: a SAEM that has converged, a rule that never triggers, and different draws under the first rule.
    - {<<: *stalling, iteration: long_range, warm_up: 100, label: "warmed SAEM, long range"}
    - {<<: *rule, iteration: {name: gradient, tolerance: 1e-6}, label: "Gu–Zhu, tolerance 10⁻⁶"}
    - {<<: *rule, most_iterations: 10000, label: "1 small change, again"}
figures: [early_stops]
claims:
  - {source: Jank 3.4, statement: "A small change can be chance, and asking for several ends nearer the MLE",
     column: error, of: {algorithm: 3 small changes}, over: {algorithm: 1 small change}, below: 1,
     control: {of: {algorithm: "1 small change, again"}}}
  - {source: Jank 3.4, statement: Long lags keep a stalled SAEM from stopping,
     column: iterations, of: {algorithm: "SAEM, long range"}, above: 300,
     control: {of: {algorithm: "warmed SAEM, long range"}}}
  - &ends_near
    {source: Which algorithm, statement: A rule on changes in standard errors ends a slow EM within a tenth of one,
     column: median_error, of: {algorithm: 3 changes small in SE}, below: 0.1,
     control: {of: {algorithm: 1 small change}}}
  - &saves
    {source: Which algorithm, statement: And it saves most of the budget,
     column: draws, of: {algorithm: 3 changes small in SE}, over: {algorithm: no rule}, below: 0.5,
     control: {of: {algorithm: "Gu–Zhu, tolerance 10⁻⁶"}}}
  - {<<: *ends_near, statement: Gu and Zhu's gradient rule does too, of: {algorithm: Gu–Zhu gradient}}
  - {<<: *saves, statement: And it stops before the budget does, of: {algorithm: Gu–Zhu gradient}, below: 0.9}
