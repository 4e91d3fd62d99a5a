"""Run the benchmarks named, or the main ones, each in its own process: python -m benchmarks lookup ssd"""

import subprocess
import sys

from benchmarks.measure import machine

MAIN = ["lookup", "predict", "rest", "ssd", "writes", "scale", "chart"]

print(machine(), flush=True)
names = sys.argv[1:] or MAIN
failed = [name for name in names if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])]
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
