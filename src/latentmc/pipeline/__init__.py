"""Everything that Snakemake runs. The subpackages import none of the top-level modules.

config          merges a user's settings with the shipped studies, and validates them
registry        the built-in tables, claims and figures; `custom` loads a user's
output_specs    the tables and figures that one study lists
targets         the inputs, parameters and stamp files of each rule
output_files    the file names in a results directory, and the removal of stale outputs
preflight       the checks before any job starts; `lock` admits one run at a time
schedulers      job submission and status for PBS, Grid Engine and LSF
run_rule        the entry point of each rule, which calls `build`, `fit_job`, `report` or another
"""
