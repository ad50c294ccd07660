title: "Theorems 4 and 5: s = exp(nγ)"
data: fresh
jobs_by: []   # each grid is a job
grid:
  - &gaussian
    model: {name: gaussian, rho: 0.9, label: Gaussian}
    truth: {theta: 0.0}
    replicates: 300
    n: [62, 250, 1000, 4000]
    # δ = 0.042632, times 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75 and 1
    s: [{rate: 0.0042632}, {rate: 0.0085263}, {rate: 0.012789}, {rate: 0.017053}, {rate: 0.021316},
        {rate: 0.025579}, {rate: 0.031974}, {rate: 0.042632}]
    phi: [{from: truth, offset: -0.1}]
    algorithm: [mcml]
  - {<<: *gaussian, replicates: 4000, s: [{rate: 0.053289}]}   # 1.25 δ, for the claims
  - &mixture
    model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    replicates: 60
    n: [62, 250, 1000, 4000]
    # δ = 0.070661, times 0.1, 0.25, 0.5 and 0.75
    s: [{rate: 0.0070661}, {rate: 0.017665}, {rate: 0.035331}, {rate: 0.052996}]
    phi: [{from: fixed, value: {w1: 0.5, mean1: 0.2, mean2: 2.2}}]
    algorithm: [mcml]
  - {<<: *mixture, replicates: 500, s: [{rate: 0.088326}]}   # 1.25 δ
figures: [phase_diagram, normality]
claims: [theorems4_5]
