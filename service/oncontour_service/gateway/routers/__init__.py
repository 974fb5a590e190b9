"""The HTTP routes. Each parses its request, calls the application layer, and builds the response.

A route function's name is its OpenAPI `operationId` and its `route` metric label: do not rename it.
"""
