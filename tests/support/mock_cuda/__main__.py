"""Runs Python on the mock: `PYTHONPATH=tests python -m support.mock_cuda RANKS ARGUMENT...`."""

import sys

from support import launcher
from support.mock_cuda import job

if len(sys.argv) < 3 or not sys.argv[1].isdecimal():
    sys.exit(__doc__)
if obstacle := job.obstacle():
    sys.exit(obstacle)
sys.exit(launcher.start(int(sys.argv[1]), *sys.argv[2:], env=job.environment()).wait())
