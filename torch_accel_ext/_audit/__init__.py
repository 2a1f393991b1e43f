"""The hardware audit. Here is its report: as data, as text, stored and compared.

`judging` makes a report from records, and `live` gathers the records of a running job.
"""
