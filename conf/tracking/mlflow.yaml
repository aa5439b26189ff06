name: mlflow
_target_: server_app.tracking.to_mlflow.MLflow
# null is $MLFLOW_TRACKING_URI, or else the file mlflow.db in the current directory.
uri: null
experiment: fedcams
