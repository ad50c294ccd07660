title: "Jank 3.3: M-steps and accelerations"
model: {name: normal_mixture, sd: 1, label: Normal mixture}
truth: {w1: 0.4, mean1: 0, mean2: 2}
data: fresh
replicates: 6
jobs_by: []   # the study takes a few seconds
grid:
  n: [400]
  s: [1]   # the E-step is exact
  phi: [{from: truth, offset: {w1: 0.3, mean1: 0.6, mean2: 0.6}}]
  algorithm:
    - &em {name: em, tolerance: 1e-4, floor: 0.1, maximisation: closed_form, label: closed form}
    - {<<: *em, maximisation: {name: newton, grid: 5}, label: Newton}
    - {<<: *em, maximisation: bfgs, label: BFGS}
    - {<<: *em, maximisation: dfp, label: DFP}
    - {<<: *em, maximisation: lange, label: Lange}
    - {<<: *em, maximisation: ecm, label: ECM}
    - {<<: *em, maximisation: ecme, label: ECME}
    - {<<: *em, maximisation: conjugate_gradient, label: conjugate gradient}
    - {<<: *em, maximisation: qn1, label: QN1}
    - {<<: *em, maximisation: qn2, label: QN2}
figures: [iterations]
claims:
  - {source: Jank 3.3, statement: Jamshidian and Jennrich's steps accelerate EM,
     column: iterations, of: {algorithm: QN2}, over: {algorithm: closed form}, below: 1,
     control: {of: {algorithm: Lange}}}
