"""The `rushlight` command."""

import signal
import sys

from rushlight import _engine


def main() -> int:
    # The command has its own handler, after which Python's would raise once it has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _engine.main(["rushlight", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
