# Snakemake loads this profile automatically, also in addition to a cluster profile.
scheduler: greedy        # the default solver takes longer than these jobs
scheduler-subsample: 200
rerun-incomplete: true
keep-going: true
show-failed-logs: true
nolock: true             # the workflow uses a separate lock, which is released if the run is killed
