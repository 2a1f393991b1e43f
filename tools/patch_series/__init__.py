"""Turns patches/ into commits and back. patches/README.md describes the commands."""
