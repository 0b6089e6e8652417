"""`python -m benchmarks`."""

import sys

from benchmarks.command import main

if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\nbenchmarks: interrupted", file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        sys.exit(f"benchmarks: {error}")
