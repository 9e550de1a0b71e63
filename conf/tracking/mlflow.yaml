# With no uri: MLFLOW_TRACKING_URI, or else mlflow.db in the working directory.
name: mlflow
