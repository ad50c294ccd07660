title: "The same contrast where every draw must be made"
data: fresh
replicates: 60
jobs_by: []   # each grid is a job
# A model's two starts coincide at its smallest n. Its last grids, at a larger n, are for the claims.
grid:
  - &hmm
    model: {name: normal_hmm, sd: 1, initial: uniform, label: Hidden Markov model}
    truth: {p12: 0.2, p21: 0.2, mean1: 0, mean2: 2.5}
    replicates: 100
    n: [40, 100, 160]
    s: [1, 20, 400]
    phi:
      - &hmm_fixed {from: truth, offset: {p12: 0.22, p21: 0.22}, label: θ* + c}
      - &hmm_near {from: truth, offset: {p12: 1.39, p21: 1.39}, power: 0.5, label: θ* + c/√n}
    algorithm: [mcml]
  - {<<: *hmm, n: [160], s: [2e4], phi: [*hmm_fixed]}
  - {<<: *hmm, n: [500], s: [1100], phi: [*hmm_fixed]}
  - {<<: *hmm, n: [500], s: [10], phi: [*hmm_near]}
  - &logit
    model: {name: logit_normal, size: 6, label: Logit-normal}
    truth: {x: 1, sd_group: 1.5}
    n: [10, 30, 55]
    s: [1, 20, 400]
    phi:
      - &logit_fixed {from: truth, offset: {x: 1.2}, label: θ* + c}
      - &logit_near {from: truth, offset: {x: 3.79}, power: 0.5, label: θ* + c/√n}
    algorithm: [{name: mcml, sampler: rejection, label: mcml}]
  - {<<: *logit, n: [30], s: [4000], phi: [*logit_fixed]}
  - {<<: *logit, n: [55], s: [3e4], phi: [*logit_fixed], replicates: 40}
  - {<<: *logit, n: [200], s: [1100], phi: [*logit_fixed], replicates: 40}
  - {<<: *logit, n: [200], s: [10], phi: [*logit_near]}
  - &volatility
    model: {name: volatility, label: Stochastic volatility}
    truth: {sigma: 1, phi: 0.3, sd_innov: 1.8}
    n: [25, 70, 120]
    s: [1, 20, 200]
    phi:
      - &volatility_fixed {from: truth, offset: {sigma: 0.5}, label: θ* + c}
      - &volatility_near {from: truth, offset: {sigma: 2.5}, power: 0.5, label: θ* + c/√n}
    algorithm: [{name: mcml, sampler: filter, label: mcml}]
  - {<<: *volatility, n: [120], s: [6000], phi: [*volatility_fixed], replicates: 40}
  - {<<: *volatility, n: [600], s: [1100], phi: [*volatility_fixed], replicates: 30}
  - {<<: *volatility, n: [600], s: [10], phi: [*volatility_near]}
figures: [direct_contrast]
claims:
  - &contrast
    {source: Abstract, statement: A fixed φ needs over a hundred times as many draws as a √n-consistent φ_n,
     column: median_error, among: {model: Hidden Markov model},
     of: {n: 500, phi: θ* + c/√n}, over: {n: 500, phi: θ* + c}, below: 1,
     control: {of: {n: 40, phi: θ* + c/√n, s: 1}, over: {n: 40, phi: θ* + c, s: 400}}}
  - {<<: *contrast, among: {model: Logit-normal}, of: {n: 200, phi: θ* + c/√n}, over: {n: 200, phi: θ* + c},
     control: {of: {n: 10, phi: θ* + c/√n, s: 1}, over: {n: 10, phi: θ* + c, s: 400}}}
  - {<<: *contrast, among: {model: Stochastic volatility}, of: {n: 600, phi: θ* + c/√n}, over: {n: 600, phi: θ* + c},
     control: {of: {n: 25, phi: θ* + c/√n, s: 1}, over: {n: 25, phi: θ* + c, s: 200}}}
