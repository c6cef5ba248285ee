import sys

from ..errors import unwind_on_signals
from .cli import main

sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
unwind_on_signals()
sys.exit(main())
