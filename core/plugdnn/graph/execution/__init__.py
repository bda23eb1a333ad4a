"""Running a graph: schedule (once) -> bind and plan memory (once for each size) -> launches."""
