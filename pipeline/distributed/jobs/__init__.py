"""Submit a command to a cluster through the Ray Jobs API."""
