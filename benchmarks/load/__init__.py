"""The service under load, and the figures that sizing it needs."""
