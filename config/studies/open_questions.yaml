title: "What the paper leaves open: numerical evidence"
model: {name: gaussian, rho: 0.9, label: Gaussian}
truth: {theta: 0.0}
replicates: 200
jobs_by: [n]   # except for the grids that take only seconds
grid:
  - n: [1000, 4000, 12000]
    # δ = 0.042632, times 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 1 and 1.25
    s: [{rate: 0.0042632}, {rate: 0.0085263}, {rate: 0.012789}, {rate: 0.017053}, {rate: 0.021316},
        {rate: 0.025579}, {rate: 0.031974}, {rate: 0.042632}, {rate: 0.053289}]
    phi: [{from: mle, offset: -0.1}]
    algorithm: [mcml]
    jobs_by: []
  - data: fresh
    n: &growing [100, 1600, 25600]
    s: [{times: 10, power: 1}]
    phi: [{from: pilot}, {from: sem}, {from: bayes}]
    algorithm: [mcml]
  - data: fresh
    n: *growing
    s: [{times: 10, power: 1}]
    phi: [{from: truth, offset: -0.1}]
    algorithm: [iterated_mcml, mcml]   # MCML from the same start is the claims' control
    jobs_by: []
figures: [half_delta, same_data_starts]
claims: [open_questions]
