title: "Jank 3.3: M-steps under a simulated E-step"
model: {name: logit_normal, size: 10, label: Logit-normal}   # its M-step has no closed form
truth: {x: 1, sd_group: 1.5}
replicates: 150
jobs_by: []
grid:
  n: [12]
  s: [1200]
  phi: [{from: mle, offset: {x: 0.3}}]
  algorithm:
    - &newton {name: mcem, amount: fixed, size: 100, maximisation: newton, label: Newton}
    - {<<: *newton, maximisation: lange, label: Lange}
    - {<<: *newton, maximisation: bfgs, label: BFGS}
    - {<<: *newton, maximisation: ecm, label: ECM}
    - {<<: *newton, maximisation: qn2, label: QN2}
    - {<<: *newton, size: 10, most_iterations: 12, label: "Newton, a tenth of the draws"}
figures: [final_errors]
claims:
  - {source: Jank 3.3, statement: "With a simulated E-step, simpler M-steps end as near the MLE as Newton–Raphson",
     column: error, of: {algorithm: Newton}, over: [{algorithm: Lange}, {algorithm: BFGS}, {algorithm: ECM}],
     equals: 1, margin: 1.5, control: {over: {algorithm: "Newton, a tenth of the draws"}}}
