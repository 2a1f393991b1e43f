"""Plumbing for every room: safe text, child processes, and what differs between releases."""
