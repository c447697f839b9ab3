"""Renders certificates as terminal text, HTML and Markdown. It reads no table and no model."""
