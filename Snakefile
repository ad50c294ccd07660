# A study:  estimate (one job for each partition of its grid) → aggregate → tables → figures
# A fit:    fit → fit_figures
# Finally:  claims concatenates the studies' claims, and report renders one HTML page.
# The rules stamp and unlist detect changed settings or source (freshness.smk).
#
# Figure 1 of Douc et al., results/paper/figure1.pdf, belongs to the study config/studies/paper.yaml.
# It is the rule `figures` with study = paper and figure = figure1, and reads paper/runs.parquet and
# the table paper/asymptotics.parquet.

from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"
include: "workflow/rules/estimate.smk"
include: "workflow/rules/aggregate.smk"
include: "workflow/rules/tables.smk"
include: "workflow/rules/figures.smk"
include: "workflow/rules/fit.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/freshness.smk"


rule all:
    """Build the studies and fits under `build`, and their report."""
    default_target: True
    input:
        get_default_target_files,


# `snakemake paper` builds one study or fit.
for target_name, rule_name in TARGET_RULE_NAMES.items():

    rule:
        name:
            rule_name
        input:
            partial(get_target_files, target_name),
