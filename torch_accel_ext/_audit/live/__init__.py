"""One rank's part in an audit of a running job. `call.audit` is the way in."""
