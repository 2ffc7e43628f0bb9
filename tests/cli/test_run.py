"""`symmem run`: starting ranks, and leaving none behind."""

import fcntl
import os
import signal
import termios

from command import SYMMEM, CommandTest, finish, started

# Each rank prints its own process id and that of a grandchild, then waits.
WAITING_RANK = "sleep 100 & echo $$ $!; wait"


def job(ranks, script):
    return [SYMMEM, "run", "-n", str(ranks), "--", "sh", "-c", script]


def read_pids(process, ranks):
    return [int(pid) for _ in range(ranks) for pid in process.stdout.readline().split()]


class Run(CommandTest):
    def test_ranks_learn_their_place_in_a_job_that_is_theirs_alone(self):
        script = "echo $SYMMEM_RANK $SYMMEM_WORLD_SIZE $SYMMEM_JOB"
        names = set()
        for _ in range(2):
            lines = sorted(line.split() for line in self.call(*job(3, script)).stdout.splitlines())
            name = lines[0][2]
            self.assertEqual(lines, [[rank, "3", name] for rank in "012"])
            names.add(name)
        self.assertEqual(len(names), 2)

    def test_the_programs_arguments_are_not_taken_for_ours(self):
        arguments = ["-n", "5", "--help", "--", "two words", ""]
        for flags in [["-n", "1", "--"], ["-n", "1"], ["-n1"], ["--ranks=1"]]:
            with self.subTest(flags):
                result = self.symmem("run", *flags, "printf", "[%s]", *arguments)
                self.assertEqual(result.stdout, "".join(f"[{word}]" for word in arguments))

    def test_only_the_first_rank_reads_the_input(self):
        result = self.call(*job(3, "echo $SYMMEM_RANK:$(cat)"), typed="hello")
        self.assertEqual(sorted(result.stdout.split()), ["0:hello", "1:", "2:"])

    def test_a_program_that_cannot_start_is_named_once(self):
        for program, status in [("./no-such-program", 127), ("/dev/null", 126)]:
            with self.subTest(program):
                result = self.symmem("run", "-n", "4", "--", program, status=status)
                self.assertEqual(result.stderr.count(f"cannot run '{program}'"), 1, result)

    def test_a_rank_that_succeeds_early_does_not_end_the_others(self):
        result = self.call(*job(2, "[ $SYMMEM_RANK = 0 ] || { sleep 0.2; echo late; }"))
        self.assertEqual(result.stdout, "late\n")

    def test_a_failure_is_passed_on_and_ends_even_ranks_that_ignore_sigterm(self):
        script = "trap '' TERM; sleep 100 & echo $$ $!; read go && exit 7; wait"
        with started(*job(3, script)) as process:
            pids = read_pids(process, 3)
            result = finish(process, "go\n")
            self.assert_ended(pids)
        self.assertEqual(result.returncode, 7)
        self.assertEqual(result.stderr, "symmem: rank 0 exited with status 7\n")

    def test_every_failure_is_named_and_the_first_gives_the_status(self):
        result = self.call(*job(2, "[ $SYMMEM_RANK = 1 ] && exit 3; sleep 0.5; exit 4"), status=3)
        self.assertIn("rank 1 exited with status 3", result.stderr)
        self.assertIn("rank 0 exited with status 4", result.stderr)

    def test_a_killed_rank_is_named(self):
        result = self.call(*job(2, "[ $SYMMEM_RANK = 0 ] || kill -KILL $$"), status=137)
        self.assertIn("rank 1 was killed by signal 9", result.stderr)

    def test_a_signal_to_the_launcher_ends_the_job(self):
        for number in [signal.SIGINT, signal.SIGTERM]:
            with self.subTest(number), started(*job(2, WAITING_RANK)) as process:
                pids = read_pids(process, 2)
                process.send_signal(number)
                self.assertEqual(finish(process).returncode, 128 + number)
                self.assert_ended(pids)

    def test_ranks_do_not_outlive_a_killed_launcher(self):
        with started(*job(2, "echo $$; exec sleep 100")) as process:
            pids = read_pids(process, 2)
            process.kill()
            self.assert_ended(pids)

    def test_a_rank_that_ends_before_it_has_met_any_other_is_named(self):
        script = f'test "$SYMMEM_RANK" = 1 || exec "{SYMMEM}" check'
        with started(*job(2, script)) as process:
            self.assertIn("rank 1 died before all ranks had arrived", finish(process).stderr)

    def test_ctrl_c_at_a_terminal_ends_the_job_and_the_shells_loop(self):
        keyboard, terminal = os.openpty()
        self.addCleanup(os.close, keyboard)
        self.addCleanup(os.close, terminal)

        def take_terminal():
            fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)

        with started(*job(2, WAITING_RANK), stdin=terminal, preexec_fn=take_terminal) as process:
            pids = read_pids(process, 2)
            os.write(keyboard, b"\x03")
            self.assertEqual(finish(process).returncode, -signal.SIGINT)
            self.assert_ended(pids)
