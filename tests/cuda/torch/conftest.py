"""PyTorch on a real GPU. The mock cannot run its kernels, so only `make test-gpu` runs these."""

from importlib.util import find_spec

from support.gpu import ON_HARDWARE

collect_ignore_glob = [] if ON_HARDWARE and find_spec("torch") else ["test_*.py"]
