rule figures:
    """Plot one of the figures that a study lists.

    `FIGURES` in latentmc/pipeline/registry.py gives each figure's function and input tables.
    """
    input:
        runs=RESULTS / "{study}/runs.parquet",
        timings=RESULTS / "{study}/timings.parquet",
        tables=lambda wildcards: TARGETS.list_input_table_paths(wildcards.study, wildcards.figure),
        stamp=lambda wildcards: get_stamp_path(wildcards.study, wildcards.figure),
    output:
        pdf=RESULTS / "{study}/{figure}.pdf",
        png=report(
            str(RESULTS / "{study}/{figure}.png"),
            caption="../report/figure.rst",
            category="{study}",
            labels={"figure": "{figure}"},
        ),
    log:
        RESULTS / "{study}/logs/{figure}.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
        caption=lambda wildcards: TARGETS.get_caption(wildcards.study, wildcards.figure),
        settings=lambda wildcards: TARGETS.serialise_output_settings(
            wildcards.study, wildcards.figure
        ),
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule build:write_study_output "
        "{output.pdf:q} {params.settings:q} "
        "{input.runs:q} {input.timings:q} {input.tables:q} 2> {log:q}"
