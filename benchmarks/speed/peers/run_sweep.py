"""A peer's sweep: one process for each core, which starts once and does its runs in turn."""

import os
import runpy
import subprocess
import sys

script, run_count, *core_index = sys.argv[1:]
cores = sorted(os.sched_getaffinity(0))
if core_index:
    os.sched_setaffinity(0, [cores[int(core_index[0])]])
    for _ in range(int(core_index[0]), int(run_count), len(cores)):
        runpy.run_path(script)
else:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, *sys.argv, str(index)], env=environment)
        for index in range(len(cores))
    ]
    sys.exit(max(abs(process.wait()) for process in processes))
