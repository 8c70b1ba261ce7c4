"""From a graph to its values: fusion, planning, the streaming loop and the executors."""
