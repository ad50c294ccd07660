# Grid Engine. Needs the extra `cluster`.
executor: cluster-generic
jobs: 200
retries: 2   # each retry doubles a job's memory and run time
latency-wait: 60
cluster-generic-submit-cmd: >-
  latentmc-scheduler submit sge
  qsub -terse -V -cwd -S /bin/sh -j y -o /dev/null -l mem_free={resources.mem_mb}M
  -l h_rt=0:{resources.runtime}:0
cluster-generic-status-cmd: latentmc-scheduler status sge
cluster-generic-cancel-cmd: qdel
