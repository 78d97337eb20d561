"""`python -m serving` is `gated-serving`."""

from serving.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
