title: "Jank 3.1.3 and 3.4, and Section 3.3: what an average of the iterates can and cannot do"
jobs_by: []   # each grid is a job
grid:
  - &gaussian
    model: {name: gaussian, rho: 0.9, label: "Gaussian, n = 120"}
    truth: {theta: 0.0}
    replicates: 300
    n: [120]
    s: [2000, 8000]
    phi: [{from: mle, offset: -0.3}]
    algorithm:
      - &mcem {name: sem, size: 50, average: false, label: last iterate}
      - {<<: *mcem, average: true, burn_in: 0, label: average of all}
      - {<<: *mcem, average: true, burn_in: 25, label: average after 25}
      - {<<: *mcem, average: true, burn_in: 25, window: 10, label: window of 10}
      - {name: saem, size: 50, warm_up: 30, average: false, label: SAEM}
  - <<: *gaussian
    s: [8000]
    algorithm: [{<<: *mcem, average: true, burn_in: 155, label: average after 155}]
  - &small
    model: {name: normal_mixture, sd: 1, label: "Normal mixture, n = 40"}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    data: fresh
    replicates: 100
    n: [40]
    s: [100, 1000]
    phi: [{from: truth}]
    algorithm: [sem]
  - <<: *small
    model: {name: gaussian, rho: 0.8, label: "Gaussian, n = 40"}
    truth: {theta: 0.0}
figures: [convergence]
claims:   # each iteration takes 50 draws, so s = 8000 is 160 iterations
  - {source: Jank 3.1.3, statement: With a fixed sample size the error persists,
     column: error, among: {algorithm: last iterate}, of: {s: 8000}, over: {s: 2000}, equals: 1, margin: 1.5,
     control: {among: {algorithm: average after 25}}}
  - {source: Jank 3.1.3, statement: Averaging after a burn-in removes that error,
     column: error, among: {s: 8000}, of: {algorithm: average after 25}, over: {algorithm: last iterate}, below: 0.5,
     control: {of: {algorithm: average of all}}}
  - {source: Jank 3.1.3, statement: Averaging too early biases the estimate,
     column: error, among: {s: 2000}, of: {algorithm: average of all}, over: {algorithm: last iterate}, above: 1,
     control: {of: {algorithm: average after 25}}}
  - {source: Jank 3.1.3, statement: Averaging too late leaves it noisy,
     column: variance, among: {s: 8000}, of: {algorithm: average after 155}, over: {algorithm: average after 25},
     above: 2, control: {of: {algorithm: average of all}}}
  - {source: Jank 3.4, statement: A moving average over a fixed window stays as variable however long the run,
     column: error, among: {algorithm: window of 10}, of: {s: 8000}, over: {s: 2000}, equals: 1, margin: 1.5,
     control: {among: {algorithm: average after 25}}}
  - {source: Section 3.3, statement: Outside the Gaussian model SEM's average need not tend to the MLE,
     column: error, among: {model: "Normal mixture, n = 40"}, of: {s: 1000}, over: {s: 100}, above: 0.5,
     control: {among: {model: "Gaussian, n = 40"}}}
  - {source: Jank 3.2, statement: SAEM converges with a constant sample size,
     column: error, among: {algorithm: SAEM}, of: {s: 8000}, over: {s: 2000}, below: 1,
     control: {among: {algorithm: last iterate}}}
