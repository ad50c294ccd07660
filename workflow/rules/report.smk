rule report:
    """Render the claims, figures and tables under `build` as one self-contained HTML page."""
    input:
        contents=lambda wildcards: TARGETS.list_report_input_paths(),
        cleanup_stamps=lambda wildcards: TARGETS.list_cleanup_stamp_paths(SETTINGS.build),
        stamp=lambda wildcards: TARGETS.get_stamp_path("all", "report"),
    output:
        RESULTS / "report.html",
    log:
        RESULTS / "logs/report.log",
    conda:
        CONDA_ENVIRONMENT
    resources:
        mem_mb=double_on_retry(2000),
        runtime=double_on_retry(30),
    params:
        python=PYTHON,
        settings=lambda wildcards: TARGETS.serialise_report_titles_and_captions(),
    shell:
        "exec {params.python:q} -m latentmc.pipeline.run_rule report:write_html_report "
        "{output:q} {params.settings:q} {input.contents:q} 2> {log:q}"
