title: "Jank 3.5: how often each search finds the best mode"
model: {name: normal_mixture, components: 8, sd: 1, label: Eight normals}
truth: {w1: 0.37, w2: 0.09, w3: 0.09, w4: 0.09, w5: 0.09, w6: 0.09, w7: 0.09,
        mean1: 0, mean2: 7, mean3: 14, mean4: 21, mean5: 28, mean6: 35, mean7: 42, mean8: 49}
data: fresh
replicates: 40
jobs_by: []
grid:
  n: [150]
  s: [2000]   # the budget of every Monte Carlo search
  phi: [{from: fixed, value: {w1: 0.12, w2: 0.12, w3: 0.12, w4: 0.18, w5: 0.09, w6: 0.18, w7: 0.09,
                              mean1: -1, mean2: 0, mean3: 1, mean4: 10, mean5: 21, mean6: 31, mean7: 42, mean8: 49}}]
  algorithm:
    - {name: em, tolerance: 1e-3, label: em}
    - {name: booth_hobert, size: 5, label: booth_hobert}
    - sem
    - annealed
    - {name: genetic, size: 5, convergence: {name: multiple_starts, members: 4}, label: 4 starts without breeding}
    - {name: genetic, size: 5, members: 4, generations: 25, em_steps: 2, label: genetic}
    - {name: auto, starts: 24, label: auto}
figures: [best_mode]
claims:
  - {source: Jank 3.5, statement: EM stays with the maximum nearest to its start,
     column: near, of: {algorithm: em}, below: 0.5, control: {of: {algorithm: auto}}}
  - {source: Jank 3.5, statement: A genetic search finds the global maximum more often than Monte Carlo EM's noise,
     column: near, of: {algorithm: genetic}, less: [{algorithm: booth_hobert}, {algorithm: sem}, {algorithm: annealed}],
     above: 0, control: {of: {algorithm: em}}}
  - {source: Jank 3.5, statement: And more often than the same starts without breeding,
     column: near, of: {algorithm: genetic}, less: {algorithm: 4 starts without breeding}, above: 0,
     control: {of: {algorithm: sem}}}
