import os

# These run only from `make test-emulated`.
collect_ignore_glob = [] if "HOST_RESULTS" in os.environ else ["test_*.py"]
