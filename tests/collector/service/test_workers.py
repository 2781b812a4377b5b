"""The collector's worker processes."""

import subprocess
import sys

PROGRAM = """
import asyncio, resource
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_proto.errors import JoulemeshError

usual = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
workers = Workers(None)
try:
    asyncio.run(workers.call(abs, -1))
except JoulemeshError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, usual)
print(asyncio.run(workers.call(abs, -7)))
workers.close()
"""


def test_work_goes_on_after_a_moment_in_which_no_process_could_start():
    done = subprocess.run([sys.executable, "-B", "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.startswith("cannot start a process"), done.stderr
    assert done.stdout.endswith("\n7\n"), done.stderr
