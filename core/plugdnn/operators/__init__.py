"""What each operator means: arguments to Problem, shape and dtype rules, and a reference."""
