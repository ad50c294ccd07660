# From the repository's root: micromamba create -f environment.yml (or conda env create).
name: latentmc
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - make
  - c-compiler   # immutables, which Snakemake needs, has no wheel for this Python
  - pip:   # conda-forge has no Snakemake, and this gives the versions that `make env` gives
      - --constraint constraints.txt
      - --editable .[test]
