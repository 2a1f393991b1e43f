"""Commands for the project's maintainers. Run them from the root of a checkout."""
