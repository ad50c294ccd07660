# LSF 10.1.0.2 or later, for the units of memory. Needs the extra `cluster`.
executor: cluster-generic
jobs: 200
retries: 2   # each retry doubles a job's memory and run time
latency-wait: 60
# -M only limits memory; rusage reserves it.
cluster-generic-submit-cmd: >-
  latentmc-scheduler submit lsf
  bsub -o /dev/null -n {threads} -W {resources.runtime}
  -M {resources.mem_mb}MB -R "rusage[mem={resources.mem_mb}MB]"
cluster-generic-status-cmd: latentmc-scheduler status lsf
cluster-generic-cancel-cmd: bkill
