# PBS; for other schedulers see sge.yaml and lsf.yaml. Needs the extra `cluster`.
executor: cluster-generic
jobs: 200
retries: 2   # each retry doubles a job's memory and run time
latency-wait: 60
# Torque has no `select`: write -l nodes=1:ppn={threads},mem={resources.mem_mb}mb
cluster-generic-submit-cmd: >-
  latentmc-scheduler submit pbs
  qsub -V -j oe -o /dev/null -l select=1:ncpus={threads}:mem={resources.mem_mb}mb
  -l walltime={resources.runtime}:00
cluster-generic-status-cmd: latentmc-scheduler status pbs
cluster-generic-cancel-cmd: qdel
