studies:
  robust:
    model: {name: "examples/robust.py:RobustPoisson"}
    truth: {intercept: 1, slope: 0.5, scale: 0.4}
    replicates: 5
    jobs_by: [algorithm]
    grid:
      n: [25]
      s: [1000, 4000]
      phi: [{from: default}]
      algorithm: [auto, mcem, qmcem]
