"""A user's script: `offline.py MODEL BODY OUTPUT` answers one request with `sglang.Engine`."""

import json
import sys
from pathlib import Path

import sglang

if __name__ == "__main__":
    model, body, output = sys.argv[1:]
    engine = sglang.Engine(model_path=model, device="cpu")
    try:
        reply = engine.generate(**json.loads(body))
        Path(output).write_text(json.dumps([reply, engine.get_server_info()["mm_resident"]]))
    finally:
        engine.shutdown()
