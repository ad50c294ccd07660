title: "Jank 3.1.3: rules for the sample size"
model: {name: gaussian, rho: 0.9, label: Gaussian}
truth: {theta: 0.0}
replicates: 150
jobs_by: []
grid:
  n: [120]
  s: [3000, 30000]
  phi: [{from: mle, offset: -0.3}]
  algorithm:
    - {name: sem, size: 100, average: false, label: fixed size}
    - mcem
    - booth_hobert
    - levine_casella
    - levine_fan
    - {name: levine_fan, largest_share: 1, label: "Levine–Fan, without our cap"}
    - caffo
figures: [by_budget]
claims:
  - {source: Jank 3.1.3, statement: A rule that raises the sample size removes the error of a fixed one,
     column: error, among: {s: 30000}, of: {algorithm: booth_hobert}, over: {algorithm: fixed size}, below: 0.5,
     control: {among: {s: 3000}}}
  - &too_soon
    {source: Which algorithm, statement: Levine and Fan's rule alone spends the budget too soon,
     column: error, among: {s: 30000}, of: {algorithm: "Levine–Fan, without our cap"},
     over: {algorithm: booth_hobert}, above: 2, control: {of: {algorithm: mcem}}}
  - {<<: *too_soon, statement: So does the ascent rule, of: {algorithm: caffo}}
