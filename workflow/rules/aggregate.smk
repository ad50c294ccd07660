rule aggregate:
    """Concatenate a study's job files: one row per replicate and parameter, in grid order.

    The job paths can exceed the command-line limit, so the step recomputes them from `settings`.
    """
    input:
        jobs=get_job_files,
        stamp=lambda wildcards: get_stamp_path(wildcards.study, "runs"),
    output:
        runs=RESULTS / "{study}/runs.parquet",
        timings=RESULTS / "{study}/timings.parquet",
    log:
        RESULTS / "{study}/logs/runs.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
        settings=lambda wildcards: TARGETS.serialise_study_run_settings(wildcards.study),
        output_directory=get_output_directory,
        config_file=lambda wildcards: PREFLIGHT.find_relative_config_path(wildcards.study),
    shell:
        "{params.python:q} -m latentmc.pipeline.output_files reset "
        "{params.output_directory:q} {params.config_file:q} && "
        "exec {params.python:q} -m latentmc.pipeline.run_rule "
        "studies.aggregate:aggregate_study_from_json "
        "{output.runs:q} {output.timings:q} {params.settings:q} 2> {log:q}"
