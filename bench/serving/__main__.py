import sys

from bench.serving.cli import main
from bench.serving.errors import unwind_on_signals

sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
unwind_on_signals()
sys.exit(main())
