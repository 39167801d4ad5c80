import os

# These run only from `make test-emulated`.
collect_ignore_glob = [] if "EMULATED_TARGET" in os.environ else ["test_*.py"]
