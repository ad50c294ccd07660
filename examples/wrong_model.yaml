# Run in this directory: latentmc run --cores 2 --configfile wrong_model.yaml
studies:
  wrong_model:
    generate: {name: "robust.py:RobustPoisson"}
    truth: {intercept: 1, slope: 0.5, scale: 0.4}
    model: {name: mixed, formula: "y ~ x + (1|group)", family: poisson}
    targets: {x: slope}
    data: fresh
    replicates: 200
    grid: {n: [30], algorithm: [auto]}
