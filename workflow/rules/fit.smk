rule fit:
    """Fit one of the data sets under `fits`.

    The stamp's name hashes the data file's content. That file is not an input, because its path
    may contain braces, which Snakemake parses as wildcards.
    """
    input:
        stamp=lambda wildcards: get_stamp_path(wildcards.fit, "fit"),
    output:
        multiext(str(RESULTS / "{fit}/fit"), ".parquet", ".json"),
        multiext(str(RESULTS / "{fit}/about"), ".parquet", ".csv", ".md", ".tex"),
        multiext(str(RESULTS / "{fit}/estimates"), ".parquet", ".csv", ".md", ".tex"),
        [
            RESULTS / f"{{fit}}/{stem}{ext}"
            for stem in FIT_TABLE_STEMS
            for ext in (".parquet", ".csv")
        ],
    log:
        RESULTS / "{fit}/logs/fit.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(4000),
        runtime=double_on_retry(60),
    params:
        python=PYTHON,
        data=lambda wildcards: SETTINGS.fits[wildcards.fit].data,
        settings=lambda wildcards: TARGETS.serialise_fit_settings(wildcards.fit),
        new_data=lambda wildcards: [path for path in [SETTINGS.fits[wildcards.fit].new] if path],
        output_directory=get_output_directory,
        config_file=lambda wildcards: PREFLIGHT.find_relative_config_path(wildcards.fit),
    shell:
        "{params.python:q} -m latentmc.pipeline.output_files reset "
        "{params.output_directory:q} {params.config_file:q} && "
        "exec {params.python:q} -m latentmc.pipeline.run_rule fit_job:fit_and_write_outputs "
        "{params.output_directory:q} {params.data:q} {params.settings:q} "
        "{params.new_data:q} 2> {log:q}"


rule fit_figures:
    """Plot a fit's intervals, effects, residuals and diagnostics."""
    input:
        result=RESULTS / "{fit}/fit.json",
        estimates=RESULTS / "{fit}/estimates.parquet",
        tables=[RESULTS / f"{{fit}}/{stem}.parquet" for stem in FIT_TABLE_STEMS],
        stamp=lambda wildcards: get_stamp_path(wildcards.fit, "fit_figures"),
    output:
        [RESULTS / f"{{fit}}/{stem}.pdf" for stem in FIT_FIGURE_FILES],
        [
            report(str(RESULTS / f"{{fit}}/{stem}.png"), category="{fit}")
            for stem in FIT_FIGURE_FILES
        ],
    log:
        RESULTS / "{fit}/logs/figures.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
        output_directory=get_output_directory,
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule figures.fit:write_fit_figures "
        "{params.output_directory:q} {input.result:q} {input.estimates:q} "
        "{input.tables:q} 2> {log:q}"
