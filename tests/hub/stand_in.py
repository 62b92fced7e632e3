"""Stands in for llama.cpp's converter: it logs what it is given, and does as config.json says."""

import argparse
import json
import os
import shutil
import signal
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--outfile", type=Path, required=True)
parser.add_argument("--outtype", choices=["f32", "f16", "bf16", "q8_0"])
parser.add_argument("--model-name")
parser.add_argument("--vocab-only", action="store_true")
parser.add_argument("--mmproj", action="store_true")
arguments = parser.parse_args()

files = [path for path in arguments.model.rglob("*") if path.is_file()]
configs = {p.name: json.loads(p.read_text()) for p in files if p.name.endswith("_config.json")}
config = json.loads((arguments.model / "config.json").read_text())
step = "vocabulary" if arguments.vocab_only else "projector" if arguments.mmproj else "model"
call = {
    "step": step,
    "type": arguments.outtype,
    "files": sorted(str(path.relative_to(arguments.model)) for path in files),
    "configs": configs | {"config.json": config},
    "hub": {name: value for name, value in os.environ.items() if name.startswith("HF_")},
}
with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
    print(json.dumps(call), file=log)

arguments.outfile.write_bytes(b"half of a file")
match config.get(f"on_{step}"):
    case None:
        shutil.copy(os.environ["STAND_IN_MODEL"], arguments.outfile)
    case "hang":
        signal.pause()
    case "die":
        os.kill(os.getpid(), signal.SIGKILL)
    case message:
        sys.exit(f"INFO:hf-to-gguf:Loading\n{message}\n")
