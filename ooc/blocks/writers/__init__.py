"""The sinks: what turns blocks of values into the files or objects of an array."""
