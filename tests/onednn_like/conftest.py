import platform

collect_ignore_glob = [] if platform.machine() == "x86_64" else ["test_x86_*.py"]
