"""A hardware audit of a distributed job. `call.audit` is the way in."""
