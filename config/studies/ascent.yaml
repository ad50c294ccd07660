title: "Jank 3.1.3: Caffo, Jank and Jones's ascent property"
model: {name: gaussian, rho: 0.9, label: Gaussian}   # here any step towards the MLE increases the likelihood
truth: {theta: 0.0}
replicates: 600
jobs_by: []
grid:
  n: [120]
  s: [1e6]   # never reached: each fit is one update
  phi: [{from: mle, offset: -0.015}]
  algorithm:
    - {name: mcem, amount: fixed, size: 20, most_iterations: 1, label: 20 draws}
    - {name: mcem, amount: fixed, size: 200, most_iterations: 1, label: 200 draws}
    - &ascent {name: caffo, size: 20, most_iterations: 1, label: "ascent, α = 0.25"}
    - {<<: *ascent, alpha: 0.05, label: "ascent, α = 0.05"}
figures: [ascents]
claims:
  - {source: Jank 3.1.3, statement: The ascent rule raises the likelihood with high probability,
     column: closer, of: {algorithm: "ascent, α = 0.05"}, above: 0.9, control: {of: {algorithm: 20 draws}}}
