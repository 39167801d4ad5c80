import os

# These run only from `make test-libraries`.
collect_ignore_glob = [] if "LIBRARIES_FOLDER" in os.environ else ["test_*.py"]
