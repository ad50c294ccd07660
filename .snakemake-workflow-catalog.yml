# For Snakemake's workflow catalog. Jobs run in the environment that runs Snakemake.
usage:
  mandatory-flags:
    desc: Install the package first, with `pip install .` in a clone.
    flags:
  software-stack-deployment:
    conda: false
    apptainer: false
    apptainer+conda: false
  report: true
