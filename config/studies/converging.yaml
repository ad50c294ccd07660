title: "Theorems 6 and 7: φ_n = θ* + c / n^α"
data: fresh
jobs_by: []   # each grid is a job
grid:   # Γ is exact, and Theorem 7 requires one draw
  - model: {name: gaussian, rho: 0.9, label: Gaussian}
    truth: {theta: 0.0}
    replicates: 1500
    n: [10, 300, 10000]
    s: [1]
    phi:
      - {from: truth, offset: -0.6}
      - {from: truth, offset: -0.6, power: 0.25}
      - {from: truth, offset: -0.6, power: 0.5}
    algorithm: [mcml]
  - model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 3}
    replicates: 300
    n: [100, 1000, 10000]
    s: [1]
    phi:
      - {from: truth, offset: &far {w1: 0.4, mean1: 1, mean2: 1}, label: "α = 0"}
      - {from: truth, offset: *far, power: 0.25, label: "α = 1/4"}
      - {from: truth, offset: *far, power: 0.5, label: "α = 1/2"}
    algorithm: [mcml]
figures: [converging_starts]
claims: [theorem6, theorem7]
