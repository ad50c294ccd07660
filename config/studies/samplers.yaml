title: "Jank 3.1.1: rejection, importance sampling and Markov chains as the dimension grows"
truth: {intercept: 0.3, sd_female: 1, sd_male: 1}
replicates: 30
jobs_by: []   # each grid, one for each dimension, is a job
grid:
  - &one_update
    model: &crossed {name: salamander, formula: "y ~ 1 + (1|female) + (1|male)", size: 2, label: dimension 4}
    n: [3]
    s: [1e7]   # never reached: each fit is one update from 128 retained draws
    phi: [{from: truth}]
    algorithm:
      - &update {name: mcem, amount: fixed, size: 128, most_iterations: 1, sampler: rejection, label: rejection}
      - {<<: *update, sampler: empirical_sup, label: empirical supremum}
      - {<<: *update, sampler: laplace, label: importance}
      - {<<: *update, sampler: metropolis, label: Metropolis}
      - {<<: *update, sampler: {name: gibbs, burn_in: 2}, label: Gibbs}
  - {<<: *one_update, model: {<<: *crossed, size: 4, label: dimension 8}}
  - {<<: *one_update, model: {<<: *crossed, size: 6, label: dimension 12}}
  - {<<: *one_update, model: {<<: *crossed, size: 8, label: dimension 16}}
figures: [by_dimension]
claims:
  - {source: Jank 3.1.1, statement: Rejection sampling suits only low dimensions,
     column: draws, among: {algorithm: rejection}, of: {model: dimension 16}, over: {model: dimension 4}, above: 10,
     control: {among: {algorithm: importance}}}
  - &still_works
    {source: Jank 3.1.1, statement: Importance sampling still works in a high dimension,
     column: variance_a_draw, among: {algorithm: importance}, of: {model: dimension 16}, over: {model: dimension 4},
     below: 10, control: {among: {algorithm: rejection}}}
  - {<<: *still_works, statement: So does Markov chain Monte Carlo, among: {algorithm: Metropolis}}
