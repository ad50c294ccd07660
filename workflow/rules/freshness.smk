# Snakemake does not track imported modules, and loses its record of `params` if .snakemake is
# deleted. These rules record both in the results directory, as empty stamp files named by a hash.


rule stamp:
    """Replace the stamp file of one step. `digest` hashes the step's settings and source."""
    output:
        RESULTS / ".stamps/{target}/{step}/{digest}",
    log:
        RESULTS / ".stamps/{target}/{step}/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        stamp_directory=get_output_directory,
    shell:
        "rm -f {params.stamp_directory:q}/* && touch {output:q} {log:q}"


rule unlist:
    """Remove the tables and figures that a study no longer lists."""
    output:
        RESULTS / ".listed/{study}/{digest}",
    log:
        RESULTS / ".listed/{study}/{digest}.log",
    localrule: True
    conda:
        CONDA_ENVIRONMENT
    params:
        python=PYTHON,
        stamp_directory=get_output_directory,
        study_directory=lambda wildcards: PREFLIGHT.results_directory / wildcards.study,
        output_stems=lambda wildcards: TARGETS.list_table_and_figure_stems(wildcards.study),
    shell:
        "{params.python:q} -m latentmc.pipeline.output_files prune "
        "{params.study_directory:q} {params.output_stems:q} "
        "&& rm -f {params.stamp_directory:q}/* && touch {output:q} {log:q}"
