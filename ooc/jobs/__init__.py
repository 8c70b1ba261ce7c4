"""Plan and run nodes, for results in memory, in stores or on devices."""
