"""From a Problem to a running Plan: plugins, selection, tuning and binding."""
