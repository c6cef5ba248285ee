import sys

from bench.harness.signals import unwind_on_signals
from bench.serving.cli import main

sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
unwind_on_signals()
sys.exit(main())
