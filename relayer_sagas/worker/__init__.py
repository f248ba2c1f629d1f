"""The loop around the pipeline: claiming, running, watching and stopping. Internal."""
