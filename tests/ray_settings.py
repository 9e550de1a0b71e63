"""Settings for every Ray cluster that the tests start."""

BUSY_MACHINE_RAY_ENV = {
    "RAY_worker_niceness": "0",  # At the default of 15, actors get almost no CPU while other tests run.
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "180",  # Seconds. The default is 30.
    # No test reads the dashboard's metrics.
    "RAY_enable_metrics_collection": "false",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
}
