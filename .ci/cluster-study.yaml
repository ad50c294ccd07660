# The study that .ci/installed runs with each executor, expecting identical results.
studies:
  mixture:
    model: {name: normal_mixture, sd: 1}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    data: fresh
    replicates: 6
    batch: 3
    jobs_by: [algorithm]
    figures: [errors]
    grid: {n: [100], s: [500], phi: [{from: truth}], algorithm: [mcml, sem]}
