title: "MCML from a Markov chain, and a model with an unknown constant"
jobs_by: []   # each grid is a job
grid:
  - &logit
    model: {name: logit_normal, size: 10, label: Logit-normal}
    truth: {x: 1, sd_group: 1.5}
    replicates: 40
    n: [12]
    s: [125, 500, 2000]
    phi: [{from: mle, offset: {x: 0.2}}]
    algorithm:
      - {name: mcml, sampler: rejection, label: "MCML, exact draws"}
      - {name: mcml, sampler: {name: metropolis, moves: independent}, label: "MCML, Metropolis chain"}
  - model: {name: autologistic, label: "Autologistic, 8 × 8"}   # small enough for an exact MLE
    truth: {field: 0, coupling: 0.25}
    data: fresh
    replicates: 30
    n: [64]
    s: [2000, 6000, 18000]
    phi: [{from: fixed, value: {field: 0, coupling: -0.1}}]
    algorithm:
      - {name: geyer_thompson, tolerance: 1e-3, label: geyer_thompson}   # stops only when the budget is exhausted
      - younes
      - {name: mcml, label: "Geyer–Thompson, one sample"}
figures: [convergence]
claims:
  - {source: Section 2.1, statement: MCML also finds the MLE from the draws of a Markov chain,
     column: median_error, among: {algorithm: "MCML, Metropolis chain"}, of: {s: 2000}, below: 0.1,
     control: {of: {s: 125}}}
  - &unknown_constant
    {source: Beyond the papers, statement: Geyer and Thompson's iteration finds the MLE when the constant is unknown,
     column: median_error, among: {s: 18000}, of: {algorithm: geyer_thompson}, below: 0.1,
     control: {of: {algorithm: "Geyer–Thompson, one sample"}}}
  - {<<: *unknown_constant, statement: So does Younes's stochastic approximation, of: {algorithm: younes}}
