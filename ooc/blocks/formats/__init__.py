"""One reader for each file format, and the sinks of those that ooc writes."""
