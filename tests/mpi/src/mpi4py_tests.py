"""Runs some of mpi4py's own tests on every rank: mpi4py_tests.py TESTS RESULTS NAME...

TESTS is the folder of its tests, and each NAME a module or a test in it. Each rank writes a file in the
folder RESULTS, with a line for each test: "passed" or "failed", and the test's name.
"""

import pathlib
import sys
import unittest

tests, results, *names = sys.argv[1:]
sys.path.insert(0, tests)

from mpi4py import MPI  # noqa: E402

rank = MPI.COMM_WORLD.Get_rank()
assert MPI.Query_thread() == MPI.THREAD_MULTIPLE, "the tests of threads would be skipped"


class Result(unittest.TestResult):
    def startTest(self, test):
        super().startTest(test)
        # The last of these lines says where a job hangs.
        print(f"rank {rank} starts {test.id()}\n", end="", flush=True)

    def addSuccess(self, test):
        print("passed", test.id(), file=outcomes)


with open(pathlib.Path(results, str(rank)), "w") as outcomes:
    result = Result()
    unittest.defaultTestLoader.loadTestsFromNames(names).run(result)
    for test, trace in result.errors + result.failures:
        # A part of a test stands for the whole.
        print("failed", getattr(test, "test_case", test).id(), file=outcomes)
        print(f"rank {rank} failed {test.id()}\n{trace}", flush=True)
