rule estimate:
    """Fit a subset of a study's grid, n × s × φ × algorithm, for a batch of replicates.

    A study's `jobs_by` and `batch` split it into jobs. A job's name is a label and a hash of its
    settings and source, such as n-120_r0-99_5f0c3e9d1b7a2c48, so any change gives a new path.
    """
    input:
        truth_fit=lambda wildcards: TARGETS.list_upstream_fit_paths(wildcards.study, wildcards.job),
    output:
        RESULTS / "{study}/jobs/{job}.parquet",
    log:
        RESULTS / "{study}/logs/jobs/{job}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=TARGETS.make_job_callback(
            lambda job, attempt: job.compute_requested_megabytes(attempt)
        ),
        runtime=TARGETS.make_job_callback(
            lambda job, attempt: job.compute_requested_minutes(attempt)
        ),
    params:
        python=PYTHON,
        settings=TARGETS.make_job_callback(lambda job, attempt: job.settings_json),
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule studies.job:run_job_and_write_rows "
        "{output:q} {params.settings:q} 2> {log:q}"
