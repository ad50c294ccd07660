title: "Section 3.3: stochastic EM beside MCML"
model: {name: gaussian, rho: 0.9, label: Gaussian}
truth: {theta: 0.0}
jobs_by: []   # each grid is a job
grid:
  - &averaged
    replicates: 200
    n: [120]
    s: [1, 4, 16, 64]
    phi: &fixed_start [{from: mle, offset: -0.1}]
    algorithm: [mcml, sem]
  - {<<: *averaged, replicates: 1500, s: [256]}
  - &last_iterate
    replicates: 2000
    n: [120]
    s: [1, 2, 8, 16]
    phi: *fixed_start
    algorithm: [{name: sem, average: false, label: "sem(last iterate)"}]
  - {<<: *last_iterate, replicates: 6000, s: [4]}
  - {<<: *last_iterate, data: fresh, s: [16]}
figures: [sem_against_mcml]
claims: [sem]
