"""The shardwise command. It is the same command line as that of the C++ program."""

import signal
import sys

from shardwise import _installation, _library
from shardwise._errors import Error


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the library to return.
    try:
        bridge = _library.bridge()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    from shardwise import _core

    arguments = sys.argv[1:]
    command = _installation.python_command("shardwise.__main__", arguments)
    sys.exit(_core.run_command_line(bridge, arguments, _installation.mpirun(), command))


if __name__ == "__main__":
    main()
