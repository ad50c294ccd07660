# Run in this directory: latentmc run --cores 2 --configfile power.yaml
studies:
  power:
    model: {name: mixed, formula: "y ~ arm + (1|site)", family: bernoulli, design: trial.csv}
    truth: {from: first_trial}
    data: fresh
    replicates: 1000
    grid: {n: [1, 2, 4], algorithm: [auto]}
fits:
  first_trial: {data: first_trial.csv, formula: "y ~ arm + (1|site)", family: bernoulli}
