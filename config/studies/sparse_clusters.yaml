title: "Sparse binary clusters: Wald and profile intervals, and the size of tests, beside Laplace's"
model: {name: mixed, formula: "y ~ x + (1|group)", family: bernoulli, size: 3, label: Clusters of three}
truth: {intercept: -1, x: 0}
data: fresh
replicates: 500
intervals: true
grid:
  truth.sd_group: [0, 3]   # at 0 the test of the variance is on its boundary
  n: [100]
  algorithm: [auto, laplace]
figures: [wald_and_profile]
