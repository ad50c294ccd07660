title: "Theorem 3: from a fixed φ, Γ grows exponentially"
data: fresh
replicates: 100
jobs_by: []   # each grid, one for each model, is a job
grid:   # Γ is exact, so one draw is enough. φ = θ* is each claim's control.
  - model: {name: gaussian, rho: 0.9, label: Gaussian}
    truth: {theta: 0.0}
    replicates: 400
    n: &sizes [500, 4000, 8000]
    s: [1]
    phi: [{from: truth, offset: -0.1}, {from: truth}]
    algorithm: [mcml]
  - model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    n: *sizes
    s: [1]
    phi: [{from: fixed, value: {w1: 0.6, mean1: 0.4, mean2: 2.4}}, {from: truth}]
    algorithm: [mcml]
  - model: {name: normal_hmm, sd: 1, initial: uniform, label: Normal HMM}
    truth: {p12: 0.1, p21: 0.2, mean1: 0, mean2: 2}
    replicates: 130
    n: *sizes
    s: [1]
    phi: [{from: truth, offset: {p12: 0.1, p21: 0.1, mean1: 0.2, mean2: 0.2}}, {from: truth}]
    algorithm: [mcml]
  - model: {name: poisson_hmm, initial: uniform, label: Poisson HMM}
    truth: {p12: 0.1, p21: 0.2, lambda1: 3, lambda2: 7}
    replicates: 130
    n: *sizes
    s: [1]
    phi: [{from: truth, offset: {p12: 0.1, p21: 0.1, lambda1: 0.5, lambda2: 0.5}}, {from: truth}]
    algorithm: [mcml]
figures: [gamma_growth]
claims: [theorem3]
