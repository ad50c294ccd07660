rule tables:
    """Compute one table of a study: `summary`, `claims`, a listed table, or a figure's input.

    `TABLES` in latentmc/pipeline/registry.py gives each table's function and input tables.
    """
    input:
        runs=RESULTS / "{study}/runs.parquet",
        timings=RESULTS / "{study}/timings.parquet",
        tables=lambda wildcards: TARGETS.list_input_table_paths(wildcards.study, wildcards.table),
        stamp=lambda wildcards: get_stamp_path(wildcards.study, wildcards.table),
    output:
        parquet=RESULTS / "{study}/{table}.parquet",
        csv=RESULTS / "{study}/{table}.csv",
        markdown=RESULTS / "{study}/{table}.md",
        latex=RESULTS / "{study}/{table}.tex",
    log:
        RESULTS / "{study}/logs/{table}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
        settings=lambda wildcards: TARGETS.serialise_output_settings(
            wildcards.study, wildcards.table
        ),
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule build:write_study_output "
        "{output.parquet:q} {params.settings:q} "
        "{input.runs:q} {input.timings:q} {input.tables:q} 2> {log:q}"


rule runs_csv:
    """Export runs.parquet as CSV, if the study has `tables: [runs]` or this file is a target."""
    input:
        runs=RESULTS / "{study}/runs.parquet",
        stamp=lambda wildcards: get_stamp_path(wildcards.study, "runs.csv"),
    output:
        RESULTS / "{study}/runs.csv",
    log:
        RESULTS / "{study}/logs/runs.csv.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule storage.render:export_runs_to_csv "
        "{output:q} {input.runs:q} 2> {log:q}"


rule claims:
    """Concatenate the claims tables of the studies under `build`."""
    input:
        tables=lambda wildcards: TARGETS.list_claims_table_paths(),
        cleanup_stamps=lambda wildcards: TARGETS.list_cleanup_stamp_paths(SETTINGS.build),
        stamp=lambda wildcards: TARGETS.get_stamp_path("all", "claims"),
    output:
        parquet=RESULTS / "claims.parquet",
        csv=RESULTS / "claims.csv",
        markdown=RESULTS / "claims.md",
        latex=RESULTS / "claims.tex",
    log:
        RESULTS / "logs/claims.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule "
        "tables.claims:write_combined_claims_table "
        "{output.parquet:q} {input.tables:q} 2> {log:q}"
