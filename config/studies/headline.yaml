title: "Exponential s_n against a √n-consistent φ_n"
data: fresh
jobs_by: []   # each grid is a job
# Each start has a sequence of s around its required draws. No start depends on the fitted data (H7).
grid:
  - &gaussian
    model: {name: gaussian, rho: 0.9, label: Gaussian}
    truth: {theta: 0.0}
    replicates: 1500
    n: [10, 300, 600, 900, 1200, 1500]
    s: [{times: 200, rate: 0.0275}, {times: 1e4, rate: 0.0275}, {times: 1e6, rate: 0.0275}]
    phi: [{from: truth, offset: -0.1, label: θ* + c}]
    algorithm: [mcml]
  - {<<: *gaussian, replicates: 300, s: [100, {rate: 0.0533}]}   # for the lower row; 0.0533 is 1.25 δ
  - <<: *gaussian
    replicates: 300
    s: [1e2, 1e4, 1e6, 1e9]
    phi: [{from: truth, offset: -0.266, power: 0.25, label: θ* + c/n^¼}]
  - &root_n
    <<: *gaussian
    replicates: 3000   # at the extreme n, which determine whether the required draws are bounded
    n: [10, 1500]
    s: [1e3, 3e4]
    phi: [{from: truth, offset: -0.707, power: 0.5, label: θ* + c/√n}, {from: pilot}]
  - {<<: *root_n, replicates: 300, n: [300, 600, 900, 1200]}
  - {<<: *root_n, replicates: 300, n: [10, 300, 600, 900, 1200, 1500], s: [100]}
  - {<<: *gaussian, replicates: 50, n: [300, 900, 1500], s: [100, 600], algorithm: [sem, lee]}
  - {<<: *gaussian, replicates: 50, n: [300, 900, 1500], s: [300, 2000], algorithm: [iterated_mcml]}
  - &mixture
    model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    replicates: 100
    n: [100, 400, 700, 1000]
    s: [100, {rate: 0.0884}, {times: 1, rate: 0.045}, {times: 1e3, rate: 0.045}, {times: 1e6, rate: 0.045}]
    phi: [{from: truth, offset: {w1: 0.1, mean1: 0.2, mean2: 0.2}, label: θ* + c}]   # 0.0884 is 1.25 δ
    algorithm: [mcml]
  - <<: *mixture
    s: [1e2, 1e5, 1e8, 1e12]
    phi: [{from: truth, offset: {w1: 0.316, mean1: 0.632, mean2: 0.632}, power: 0.25, label: θ* + c/n^¼}]
  - <<: *mixture
    s: [1e2, 1e4, 1e7]
    phi: [{from: truth, offset: {w1: 1, mean1: 2, mean2: 2}, power: 0.5, label: θ* + c/√n}, {from: pilot}]
figures: [headline, random_starts]
claims: [headline]
