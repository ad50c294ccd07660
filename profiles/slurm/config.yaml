# Needs the extra `slurm`. docs/clusters.md says how to set an account and a partition.
executor: slurm
jobs: 200
retries: 2                     # each retry doubles a job's memory and run time
latency-wait: 60
slurm-no-account: true         # if your cluster needs one, set slurm_account
slurm-status-command: squeue   # sacct hangs where there is no accounting
# The plugin polls up to 180 s apart, and accepts squeue only if SLURM retains a finished job
# (MinJobAge, by default 300 s) for three times this value. Keep it above 60 and at most 100.
slurm-init-seconds-before-status-checks: 70
