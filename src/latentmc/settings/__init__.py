"""Validated options, configurable components, and the registries that select them by name."""
