title: "Theorems 1 and 2 on the Gaussian example, with more runs than the paper's figures"
model: {name: gaussian, rho: 0.9, label: Gaussian}
truth: {theta: 0.0}
replicates: 5000
jobs_by: [n]
grid:
  n: [15, 120]
  s: [1, 1e3, 1e6, 1e9]
  phi: [{from: mle, offset: -0.1}]
  algorithm: [mcml]
figures: [far_maxima]
claims: [theorems1_2]
