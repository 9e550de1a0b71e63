# How every command sets Hydra up. A `hydra:` block in your own file, or a hydra.* override, comes after this.
defaults:
  - override /hydra/launcher: hedgerules
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null # A config may hold a password. MLflow keeps a copy without it.
  run:
    dir: . # Any other directory is the default of `output`,
  sweep:
    dir: . # and so is this one in a sweep.
    subdir: .
