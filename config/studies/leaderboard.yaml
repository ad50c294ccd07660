title: "Which algorithm: the cost of a stated accuracy, and the worth of each one's own error"
data: fresh
replicates: 30
jobs_by: []   # each grid is a job, so that a data set's MLE is computed once
grid:   # these budgets are small, so fixed sizes and warm-ups are below their defaults
  - &blocks
    model: {name: logit_normal, label: Logit-normal}
    truth: {x: 5, sd_group: 1.3}
    n: [10]
    s: [200, 600, 2000, 6000]
    phi: [{from: default}]
    algorithm:
      [auto, mcml, iterated_mcml, lee, mcem, booth_hobert, levine_casella, levine_fan, caffo, qmcem,
       &quintana {name: quintana, size: 300, label: quintana},
       &sem {name: sem, size: 50, label: sem},
       &saem {name: saem, size: 50, warm_up: 20, label: saem},
       &gu_kong {name: gu_kong, size: 50, warm_up: 20, label: gu_kong}]
  - <<: *blocks
    model: {name: salamander, formula: "y ~ 1 + (1|female) + (1|male)", size: 5, label: Crossed design}
    truth: {intercept: 0.3, sd_female: 1.3, sd_male: 1.3}
    n: [4]
  - &mixture
    <<: *blocks
    model: {name: normal_mixture, sd: 1, label: Normal mixture}
    truth: {w1: 0.4, mean1: 0, mean2: 2}
    n: [200]
    phi: [{from: fixed, value: {w1: 0.5, mean1: 0.2, mean2: 2.2}}]
    algorithm: [mcml, iterated_mcml, lee, mcem, booth_hobert, levine_casella, levine_fan, caffo, qmcem,
                *quintana, *sem, *saem, *gu_kong, {name: annealed, size: 50, label: annealed},
                {name: genetic, members: 5, generations: 3, label: genetic}]
  - &series
    <<: *blocks
    model: {name: normal_hmm, sd: 1, initial: uniform, label: Hidden Markov series}
    truth: {p12: 0.1, p21: 0.2, mean1: 0, mean2: 2}
    n: [200]
    phi: [{from: fixed, value: {p12: 0.2, p21: 0.3, mean1: 0.2, mean2: 2.2}}]
    algorithm: [mcml, iterated_mcml, mcem, booth_hobert, levine_casella, levine_fan, caffo, qmcem,
                *quintana, *sem, *saem, *gu_kong]
  # These are deterministic. Two states need few of auto's random starts.
  - {<<: *mixture, s: [6000], algorithm: &exact [em, {name: auto, starts: 12, label: auto}]}
  - {<<: *series, s: [6000], algorithm: *exact}
figures: [ranking, own_errors]
claims:
  - &auto
    {source: Which algorithm, statement: "auto is ten times as accurate as Monte Carlo EM, averaged EM or MCML",
     column: median_error, among: {model: Logit-normal, s: 6000}, of: {algorithm: auto}, below: 0.1,
     over: [{algorithm: booth_hobert}, {algorithm: levine_casella}, {algorithm: levine_fan}, {algorithm: caffo},
            {algorithm: mcem}, {algorithm: quintana}, {algorithm: sem}, {algorithm: saem}, {algorithm: gu_kong},
            {algorithm: mcml}, {algorithm: iterated_mcml}, {algorithm: lee}],
     control: {of: {algorithm: sem}, over: {algorithm: saem}}}
  - {source: Which algorithm, statement: On the logit-normal model quasi-random points make the best Monte Carlo EM,
     column: median_error, among: {model: Logit-normal, s: 6000}, of: {algorithm: qmcem}, below: 1,
     over: [{algorithm: booth_hobert}, {algorithm: levine_casella}, {algorithm: levine_fan}, {algorithm: caffo},
            {algorithm: mcem}],
     control: {of: {algorithm: quintana}}}
  - &iterated
    {source: Which algorithm, statement: Iterating MCML removes the pull of a distant φ,
     column: median_error, among: {model: Normal mixture, s: 6000}, of: {algorithm: iterated_mcml},
     over: {algorithm: mcml}, below: 0.5, control: {of: {algorithm: mcml, s: 2000}}}
  - {<<: *iterated, statement: So does Lee's estimator where each block is one observation, of: {algorithm: lee},
     control: {among: {model: Crossed design}}}
  - {source: Which algorithm, statement: On a budget of two EM steps iterated MCML beats the rules that raise EM's sample,
     column: median_error, among: {model: Hidden Markov series, s: 200}, of: {algorithm: iterated_mcml}, below: 1,
     over: [{algorithm: booth_hobert}, {algorithm: levine_casella}, {algorithm: levine_fan}, {algorithm: caffo}],
     control: {of: {algorithm: quintana}}}
