# Every command starts from this file. A setting that no file names takes the default of its dataclass field:
# `hedgerules train --help` prints them all.
defaults:
  - data: default
  - learner: hedge
  - engine: auto
  - tracking: mlflow
  - _self_
  - experiment: null

seed: 0
validation: auto # auto, cross, holdout or none
folds: 5
