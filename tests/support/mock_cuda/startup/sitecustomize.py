"""Python runs this at start-up wherever this folder is on PYTHONPATH."""

from support.mock_cuda.attach import attach

attach()
