"""From a plan to a library: the lowered graph, its Program, memory, object files and the link."""
