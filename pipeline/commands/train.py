"""Learn a rule base from a table, score it on rows it never saw, and save it.

  hedgerules train                                  the breast cancer table that scikit-learn ships
  hedgerules train data.path=loans.csv data.target=status output=out
  hedgerules train data.path=parts/ engine=ray engine.shards=8
  hedgerules train -m learner=hedge,ifrg seed=0,1,2  a sweep: one run for each combination

The saved model is fitted on every row. Its scores come from data.test_path if given. Otherwise validation=auto
cross-validates a small table and holds out one fold of a large one; validation=none skips scoring.
After an interruption, the same command resumes. --config-dir DIR adds your own config groups.
"""

from collections.abc import Sequence

from pipeline.config.schema import RunSettings

Settings = RunSettings


def main(arguments: Sequence[str]) -> int:
    from pipeline.training.sweep import run_command  # Imported lazily to keep --help fast.

    return run_command("train", arguments)
