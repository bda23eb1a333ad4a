"""A call, from its arguments to a launch: request, build, bind and run."""
