"""Keys of run tags. Those that start with `mlflow.` are MLflow's system tags."""

COLOR = "mlflow.runColor"
DESCRIPTION = "mlflow.note.content"
PARENT_RUN = "mlflow.parentRunId"
SOURCE_NAME = "mlflow.source.name"
SOURCE_TYPE = "mlflow.source.type"
USER = "mlflow.user"

BEST_RUN = "best_run"
DATE = "date"  # Of the rows that a saved model was checked on.
ERROR = "error"
FINGERPRINT = "data.fingerprint"
FOLD = "fold"
JOB_NAME = "ray.job"
MODEL_NAME = "model.name"  # The registered name of a checked model, or else its path or URI.
MODEL_VERSION = "model.version"  # Its registered version, or else a digest of its file.
RESULT = "result"  # How the run was scored, or why it was not, in a few words. The UI groups by it.
VALIDATION = "validation"

COLOR_GROUP = "hedgerules.color_group"  # Runs that share a view, and so need different colors.
COLOR_INDEX = "hedgerules.color_index"
HISTORY = "hedgerules.history"  # Identifies the model version whose checks this run accumulates.
JOB_ID = "hedgerules.job"
SUBDIRECTORY = "hedgerules.subfolder"  # Relative to the command's output directory.
UPLOADED = "hedgerules.uploaded"  # Set once every output file is among the artifacts.
VERSION = "hedgerules.version"

# The tags that a result may set in the calling program's active run.
WRITTEN_TO_CALLER = {ERROR, FINGERPRINT, JOB_NAME, JOB_ID, RESULT, SUBDIRECTORY, UPLOADED, VALIDATION, VERSION}
