title: "Jank 3.2: SAEM's step size against the fraction of missing information"
truth: {theta: 0.0}
jobs_by: []   # each grid is a job
grid:
  - &steps
    replicates: 300
    model: {name: gaussian, rho: 0.5, label: 25% missing}
    n: [120]
    s: [1500]
    phi: [{from: mle, offset: -0.3}]
    algorithm:
      - &saem {name: saem, size: 10, warm_up: 0, average: false, step_power: 1, label: steps of 1/t}
      - {<<: *saem, step_power: 0.55, label: steps of t^−0.55}
      - {<<: *saem, step_power: 0.55, average: true, label: "steps of t^−0.55, averaged"}
      - {<<: *saem, step_power: 0.55, average: true, warm_up: 30, label: "warm-up and average"}
      - {<<: *saem, step_power: rate, label: "from EM's rate"}
  - {<<: *steps, replicates: 100, model: {name: gaussian, rho: 0.8, label: 64% missing}}
  - {<<: *steps, replicates: 150, model: {name: gaussian, rho: 0.9487, label: 90% missing}}
figures: [by_model]
claims:
  - {source: Jank 3.2, statement: Small steps slow SAEM down when much is missing,
     column: error, among: {model: 90% missing}, of: {algorithm: steps of 1/t}, over: {algorithm: steps of t^−0.55}, above: 1,
     control: {among: {model: 25% missing}}}
  - {source: Jank 3.2, statement: Large steps inflate the Monte Carlo error,
     column: variance, among: {model: 25% missing}, of: {algorithm: steps of t^−0.55}, over: {algorithm: steps of 1/t}, above: 1,
     control: {of: {algorithm: "steps of t^−0.55, averaged"}}}
  - &balances
    {source: Jank 3.2, statement: A step size from EM's rate balances the two where EM is fast,
     column: error, among: {model: 25% missing}, of: {algorithm: "from EM's rate"},
     over: [{algorithm: steps of 1/t}, {algorithm: steps of t^−0.55}], below: 1,
     control: {of: {algorithm: steps of 1/t}, over: {algorithm: steps of t^−0.55}}}
  - {<<: *balances, statement: And where EM is slow,
     among: {model: 90% missing}, below: 1.5}
  - {source: Which algorithm, statement: A warm-up with steps of 1 cures the slow start when much is missing,
     column: error, among: {model: 90% missing}, of: {algorithm: warm-up and average}, below: 0.5,
     over: [{algorithm: steps of 1/t}, {algorithm: steps of t^−0.55}, {algorithm: "steps of t^−0.55, averaged"}],
     control: {among: {model: 25% missing}}}
  - {source: Which algorithm, statement: Without one an average keeps the early iterates and is worse than the last,
     column: error, among: {model: 90% missing}, of: {algorithm: "steps of t^−0.55, averaged"},
     over: {algorithm: steps of t^−0.55}, above: 1, control: {among: {model: 25% missing}}}
