"""The `symmem` command."""

import os
import signal
import sys
from pathlib import Path

from symmem import get_prefix


def main() -> None:
    # Python ignores these two, and the ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(get_prefix(), "bin", "symmem"), ["symmem", *sys.argv[1:]])


if __name__ == "__main__":
    main()
