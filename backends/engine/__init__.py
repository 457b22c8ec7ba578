"""Runs any block-structured model inside a memory budget. It knows no model by name."""
