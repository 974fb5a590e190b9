"""Turning jobs into results: the pipeline, and the tasks that run it."""
