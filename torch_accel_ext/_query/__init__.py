"""From a device argument to an answer: resolving, remembering and `find_device`."""
