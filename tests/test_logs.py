"""The log, in a process whose standard error is a pipe."""

import subprocess
import sys

START = "import logging, hetero_moe.logs as logs; logs.start_logging(); log = logging.getLogger('hetero_moe')\n"


def started(script):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", START + script], text=True, **pipes)


def test_a_pipe_that_nobody_reads_stops_neither_the_work_nor_the_exit():
    with started("for n in range(20_000): log.info('x' * 100)") as process:
        assert process.wait(120) == 0


def test_lines_that_were_dropped_are_counted():
    script = "for n in range(20_000): log.info('line')\nprint(flush=True); logging.shutdown(); logs.say_last('end')"
    with started(script) as process:
        process.stdout.readline()
        *lines, notice, last = process.stderr.read().splitlines()
    assert (notice, last) == (f"({20_000 - len(lines)} lines were dropped, since the log was not being read)", "end")


def test_one_error_cannot_flood_the_log():
    with started("for n in range(1000): logging.getLogger('asyncio').error('again')\nlog.error('other')") as process:
        log = process.stderr.read()
    assert log.count("again") == 10 and "are left out" in log and "other" in log


def test_a_process_that_logs_nothing_starts_no_thread_to_flush():
    code = "import logging, threading, hetero_moe.logs as logs; logs.start_logging(); logging.shutdown()"
    result = subprocess.run([sys.executable, "-c", f"{code}; print(threading.active_count())"], capture_output=True)
    assert result.stdout.strip() == b"1"
