"""What depends on the order of values: sorting, searching, quantiles and bins."""
