"""The words that set a rank's variables and become the user's command, wherever bash is.

A container may lack the supervisor's Python. Launchers take a lone ":" for the start of a second
program, some strip quotes or drop empty words, and a site's wrapper may split words at spaces. So
each word travels in printf's octal escapes.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

NOT_EXECUTABLE, NOT_FOUND = 126, 127
FIRST_HOSTS_GPUS = "HPCSHARD_CUDA_VISIBLE_DEVICES"
"""CUDA_VISIBLE_DEVICES for those ranks that get none from a step of the scheduler's."""

# With these options bash reads no start-up file. Unlike dash, it passes on exported functions.
_SHELL = ("/bin/bash", "--norc", "-p", "-c")
_DECODE = 'eval${IFS}"$(printf${IFS}%b${IFS}"$@")"'
_BECOME = """
[[ $HPCSHARD_CUDA_VISIBLE_DEVICES ]] &&
    export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-$HPCSHARD_CUDA_VISIBLE_DEVICES}
[[ $(trap -p PIPE) && $1 != *=* ]] && env --default-signal=PIPE true 2>/dev/null &&
    set -- env --default-signal=PIPE -- "$@"
shopt -s execfail
exec -- "$@"
set -- $? "$1"
echo "hpcshard: cannot run '$2' on $HOSTNAME" >&2
exit $1
"""  # Some launchers hand on an ignored SIGPIPE, which bash itself cannot undo.


def wrapped(command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    exports = [f"export {name}={shlex.quote(value)};" for name, value in variables.items()]
    script = [*exports, "set --", *map(shlex.quote, command), _BECOME]
    return [*_SHELL, _DECODE, "hpcshard", *(_escaped(f" {part}") for part in script)]


def _escaped(text: str) -> str:
    return re.sub(rb"[^\w/=.-]", lambda byte: b"\\0%03o" % ord(byte[0]), os.fsencode(text)).decode()
