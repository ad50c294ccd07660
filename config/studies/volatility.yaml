title: "MCML's weights against the length of a volatility series"
model: {name: volatility, label: Stochastic volatility}
truth: {sigma: 1, phi: 0.95, sd_innov: 0.25}
replicates: 10
jobs_by: [n]
grid:
  n: [30, 120, 480, 1920]
  s: [256]
  phi: [{from: truth}]
  algorithm:   # one EM step reports the weights that MCML starts from at φ
    - &at_phi {name: mcem, amount: fixed, size: 256, maximisation: lange, sampler: {name: laplace, df: 4},
               label: "Laplace t, 4 df"}
    - {<<: *at_phi, sampler: laplace, label: "Laplace t, 4n df"}
    - {<<: *at_phi, sampler: sandmann_koopman, label: Sandmann–Koopman}
    - {<<: *at_phi, sampler: danielsson_richard, label: Danielsson–Richard}
figures: [by_length]
claims:
  - {source: Beyond the papers, statement: Importance weights degenerate as a series grows,
     column: ess_share, among: {algorithm: Sandmann–Koopman}, of: {n: 1920}, over: {n: 30}, below: 0.5,
     control: {of: {n: 120}}}
  - {source: Beyond the papers, statement: Danielsson and Richard's sampler delays that,
     column: ess_share, among: {n: 480}, of: {algorithm: Danielsson–Richard}, over: {algorithm: Sandmann–Koopman},
     above: 1, control: {of: {algorithm: "Laplace t, 4n df"}}}
