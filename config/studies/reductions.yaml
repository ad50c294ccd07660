title: "Jank 3.1.2: the gain of each variance reduction"
model: {name: logit_normal, label: Logit-normal}
truth: {x: 5, sd_group: 1.3}
replicates: 60
jobs_by: []   # the study takes a few seconds
grid:
  n: [10]
  s: [300]
  phi: [{from: truth}]   # the MLE of so few groups can have a standard deviation of 0, from which EM cannot start
  algorithm:
    - &plain {name: mcem, amount: fixed, size: 256, most_iterations: 1, label: independent}
    - {<<: *plain, points: antithetic, label: antithetic}
    - {<<: *plain, points: control_variates, label: control variates}
    - {<<: *plain, points: stratified, label: stratified}
    - {<<: *plain, points: halton, label: Halton}
    - {<<: *plain, points: sobol, label: Sobol}
    - {<<: *plain, points: lattice, label: lattice}
    - {<<: *plain, sampler: metropolis, label: Metropolis}
    - {<<: *plain, sampler: metropolis, points: cud, label: "Metropolis, Owen–Tribble"}
figures: [update_variance]
claims:
  - {source: Jank 3.1.2, statement: Quasi-Monte Carlo can gain a factor of ten or more (here in blocks of one dimension),
     column: variance, of: {algorithm: Sobol}, over: {algorithm: independent}, below: 0.1,
     control: {of: {algorithm: antithetic}}}
  - {source: Jank 3.1.2, statement: Its ideas carry over to Markov chains,
     column: variance, of: {algorithm: "Metropolis, Owen–Tribble"}, over: {algorithm: Metropolis}, below: 1,
     control: {of: {algorithm: Metropolis}, over: {algorithm: independent}}}
