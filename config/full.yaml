# The shipped studies at cluster size:
#   snakemake --profile profiles/slurm --configfile config/full.yaml
results: results/full

studies:
  headline: {extends: headline, scale: 20}
  direct_draws: {extends: direct_draws, scale: 20}
  leaderboard: {extends: leaderboard, scale: 40}
  paper: {extends: paper, scale: 100, jobs_by: []}
  example: {extends: example, scale: 40}
  sem: {extends: sem, scale: 100}
  growth: {extends: growth, scale: 40}
  threshold: {extends: threshold, scale: 100}
  converging: {extends: converging, scale: 20}
  open_questions: {extends: open_questions, scale: 100}
  collapsed: {extends: collapsed, scale: 20}
  chains: {extends: chains, scale: 20}
  volatility: {extends: volatility, scale: 60, grid: {n: [30, 60, 120, 240, 480, 960, 1920, 3840]}}
  samplers: {extends: samplers, scale: 200}
  reductions: {extends: reductions, scale: 200}
  sample_sizes: {extends: sample_sizes, scale: 20, grid: {s: [3e3, 1e4, 3e4, 1e5, 3e5]}}
  ascent: {extends: ascent, scale: 20}
  averaging: {extends: averaging, scale: 20}
  step_sizes: {extends: step_sizes, scale: 80}
  m_steps: {extends: m_steps, scale: 200}
  simulated_m_steps: {extends: simulated_m_steps, scale: 20}
  stopping: {extends: stopping, scale: 100}
  global_search: {extends: global_search, scale: 60}
