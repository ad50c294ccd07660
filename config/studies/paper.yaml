title: "Figures 1 and 2 of Douc, Cappé, Moulines and Robert (n = 30 and 60 are assumed)"
model: {name: gaussian, rho: 0.9}
truth: {theta: 0.0}
data: fixed
replicates: 500
grid:
  n: [15, 30, 60, 120]   # the paper says "15 to 120"; 30 and 60 are assumed
  s: [1, 10, 100, 1e3, 1e4, 1e5, 1e6]
  phi: [{from: mle, offset: -0.1}]
  algorithm: [mcml]
jobs_by: [n]
figures: [figure1, figure2]   # figure1 also reads the table `asymptotics`, which is built as a dependency
claims: [gaussian_example]
