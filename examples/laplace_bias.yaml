# Run in this directory: latentmc run --cores 2 --configfile laplace_bias.yaml
studies:
  laplace_bias:
    model: {name: mixed, formula: "y ~ x + (1|group)", family: bernoulli}
    truth: {intercept: -1, x: 1}
    data: fresh
    replicates: 500
    grid:
      truth.sd_group: [0.5, 1, 2]
      model.size: [2, 5, 20]
      n: [50, 200]
      algorithm:
        - auto
        - laplace
        - mine.py:pooled
        - {command: "Rscript glmer.R", label: lme4}
    depends: [glmer.R]
    figures: [nested_loop, zipper, "mine.py:my_figure"]
