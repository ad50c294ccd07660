title: "Collapsed samples beside direct draws, where both can run"
jobs_by: []   # each grid is a job
grid:
  - &gaussian
    model: {name: gaussian, rho: 0.9, label: Gaussian}
    truth: {theta: 0.0}
    replicates: 800
    n: [120]
    s: [100, 3000]
    phi: [{from: mle, offset: -0.1}]
    algorithm: [{name: mcml, label: collapsed}, {name: mcml, sample: direct, label: direct}]
  - <<: *gaussian
    model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    replicates: 400
    n: [200]
    phi: [{from: mle, offset: {w1: 0.05, mean1: 0.15, mean2: 0.15}}]
figures: [convergence]   # 100 draws are never collapsed
claims:
  - &same
    {source: Beyond the papers, statement: A collapsed sample gives the error of direct draws,
     column: median_error, among: {model: Gaussian, s: 3000}, of: {algorithm: collapsed}, over: {algorithm: direct},
     equals: 1, margin: 1.5, control: {over: {algorithm: direct, s: 100}}}
  - {<<: *same, among: {model: Normal mixture, s: 3000}}
