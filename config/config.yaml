# The defaults. Each shipped study has a file in studies/, and docs/configuration.md describes the keys.
seed: 1
results: results
build: [headline, direct_draws, leaderboard, paper, example, sem, growth, threshold, converging, open_questions,
        collapsed, chains, volatility, samplers, reductions, sample_sizes, ascent, averaging, step_sizes, m_steps,
        simulated_m_steps, stopping, global_search, sparse_clusters]
