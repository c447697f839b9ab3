"""Parses a YAML file into a frozen, validated spec, with the line number of each key."""
