"""The HTTP API. It queues jobs, and loads no runtime."""
