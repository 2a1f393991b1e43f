"""Turns patches/ into commits and back. docs/development.md describes the commands."""
