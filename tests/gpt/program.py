"""retape-gpt as its users run it. RETAPE_GPT names the program, and RETAPE_LAUNCHER what starts several ranks."""

import array
import csv
import json
import os
import resource
import signal
import subprocess
import time
import unittest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from harness import ProgramCase

PROGRAM = os.environ["RETAPE_GPT"]
LAUNCHER = os.environ.get("RETAPE_LAUNCHER")
KEPT_CHECKPOINT = Path(__file__).parent.parent / "nn" / "checkpoint_v1.safetensors"
TEXT = "".join(f"Zoë zählt {n} Äpfel, 猫 eats {n * 7 % 10} 🐟.\n" for n in range(30))
CHECKPOINT = "checkpoint.safetensors"
BEST = "best.safetensors"
SMALL = "--layers 1 --heads 2 --width 16 --context 8"


class Case(ProgramCase):
    def setUp(self) -> None:
        super().setUp()
        (self.folder / "text").write_text(TEXT, encoding="utf-8")

    def command(self, options: str, text: str = "text", ranks: int = 0) -> list[str]:
        launcher = [str(LAUNCHER), str(ranks)] if ranks else []
        source = "--token-file" if text.endswith(".npy") else "--text"
        return [*launcher, PROGRAM, "train", source, text, "--batch-size", "2", "--deterministic", *options.split()]

    def train(self, options: str, text: str = "text", ranks: int = 0) -> dict[str, Any]:
        return self.result(self.command(options, text, ranks))

    def read(self, path: str) -> bytes:
        return (self.folder / path).read_bytes()

    def logged_steps(self, out: str) -> list[int]:
        return [int(row["step"]) for row in csv.DictReader(self.read(f"{out}/log.csv").decode().splitlines())]

    def validations(self, out: str) -> dict[int, float]:
        rows = csv.DictReader(self.read(f"{out}/log.csv").decode().splitlines())
        return {int(row["step"]): float(row["val_loss"]) for row in rows if row["val_loss"]}

    def write_npy(self, name: str, ids: list[int], kind: str = "<u2") -> None:
        header = f"{{'descr': '{kind}', 'fortran_order': False, 'shape': ({len(ids)},)}}".ljust(117) + "\n"
        (self.folder / name).write_bytes(b"\x93NUMPY\1\0\x76\0" + header.encode() + array.array("H", ids).tobytes())

    def saved_step(self, out: str, file: str = CHECKPOINT) -> int:
        data = self.read(f"{out}/{file}")
        return int(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["note.step"])

    def start_until(self, command: list[str], path: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.terminate)
        while not (self.folder / path).exists():
            self.assertIsNone(process.poll())
            time.sleep(0.01)
        return process


class Training(Case):
    def test_it_learns_its_variants_agree_and_it_samples(self) -> None:
        first = self.train("--steps 1")
        self.assertEqual(sorted(path.name for path in self.folder.iterdir()), ["result.json", "text"])
        result = self.train("--steps 12 --out run")
        self.assertLess(result["val_loss"], first["val_loss"] - 0.3)
        self.assertEqual((result["steps"], result["ranks"]), (12, 1))
        self.assertAlmostEqual(result["tokens_per_s"] * result["ms_per_step"], 2 * 64 * 1000, 3)
        for variant in ("--naive", "--accumulate 2", "--no-capture --profile trace.json"):
            tolerance = 1e-4 if result["dtype"] == "f32" else 2e-2
            self.assertAlmostEqual(self.train(f"--steps 12 {variant}")["val_loss"], result["val_loss"], delta=tolerance)
        self.assertTrue(json.loads(self.read("trace.json"))["traceEvents"])
        self.assertEqual(len(ElementTree.fromstring(self.read("run/loss.svg")).findall(".//{*}polyline")), 2)

        sample = [PROGRAM, "sample", "--model", "run", "--tokens", "70", "--prompt"]
        written = self.execute([*sample, "Zoë"], check=True).stdout
        self.assertEqual((written[:3], len(written)), ("Zoë", 74))
        self.assertLessEqual(set(written), set(TEXT))
        self.refuse([*sample, "Zoë€"], "'€' (U+20AC)")

    def test_the_kept_checkpoint_still_samples(self) -> None:
        command = [PROGRAM, "sample", "--model", str(KEPT_CHECKPOINT), "--prompt", "a", "--temperature", "0"]
        self.assertEqual(self.execute([*command, "--tokens", "9"]).stdout, "abcé\nabcé\n\n")

    def test_a_token_file_trains_like_its_text_and_samples(self) -> None:
        characters = sorted(set(TEXT))
        self.write_npy("ids.npy", [characters.index(character) for character in TEXT])
        expected = self.train(f"{SMALL} --steps 4")["val_loss"]
        self.train(f"{SMALL} --steps 2 --out run", "ids.npy")
        resumed = self.train(f"{SMALL} --steps 4 --out run --resume --vocab-size {len(characters)}", "ids.npy")
        self.assertEqual(resumed["val_loss"], expected)

        sample = [PROGRAM, "sample", "--model", "run", "--tokens", "5", "--temperature", "0", "--prompt"]
        ids = [int(word) for word in self.execute([*sample, "1 2"], check=True).stdout.split()]
        self.assertEqual((ids[:2], len(ids)), ([1, 2], 7))
        letters = [chr(ord("A") + i) for i in range(len(characters))]
        tokenizer = {
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "decoder": {"type": "ByteLevel"},
            "model": {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(letters)}, "merges": []},
        }
        (self.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        text = self.execute([*sample, "BC", "--tokenizer", "tokenizer.json"], check=True).stdout
        self.assertEqual(text, "".join(letters[i] for i in ids) + "\n")
        pieces = {"type": "WordPiece", "unk_token": "A", "vocab": tokenizer["model"]["vocab"]}
        tokenizer = {"pre_tokenizer": {"type": "BertPreTokenizer"}, "decoder": {"type": "WordPiece"}, "model": pieces}
        (self.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        text = self.execute([*sample, "B C", "--tokenizer", "tokenizer.json"], check=True).stdout
        self.assertEqual(text.split(), [letters[i] for i in ids])
        self.refuse([*sample, "words"], "pass its --tokenizer")
        self.refuse(self.command(f"{SMALL} --vocab-size 3", "ids.npy"), "out of range")
        for kind, cause in (("<f2", "tokens are integers"), ("<i2", "holds -1")):
            self.write_npy("bad.npy", [0xFFFF] * 50, kind)
            self.refuse(self.command(SMALL, "bad.npy"), cause)

    def test_it_keeps_its_best_weights_and_samples_from_them(self) -> None:
        (self.folder / "text").write_text("abcd" * 45 + "dcba" * 5)  # learning the start unlearns the held-out end
        recipe = f"{SMALL} --lr 0.02 --decay-steps 30 --eval-every 2 --out run"
        self.assertRegex(self.execute(self.command(f"{recipe} --steps 20"), check=True).stderr, r"\d:\d\d left")
        result = self.train(f"{recipe} --resume")
        losses = self.validations("run")
        self.assertGreater(result["val_loss"], result["best_val_loss"] + 0.5)
        self.assertEqual(losses[self.saved_step("run", BEST)], min(losses.values()))
        folder, best, last = (
            self.execute([PROGRAM, "sample", "--tokens", "40", "--model", path], check=True).stdout
            for path in ("run", f"run/{BEST}", f"run/{CHECKPOINT}")
        )
        self.assertEqual(folder, best)
        self.assertNotEqual(folder, last)

    def test_a_short_schedule_peaks_and_decays(self) -> None:
        self.train("--steps 6 --decay-steps 5 --out run")
        rates = [float(row["lr"]) for row in csv.DictReader(self.read("run/log.csv").decode().splitlines())]
        self.assertEqual((rates[0], rates[-1]), (1e-3, 1e-4))

    def test_text_as_people_save_it_trains_like_clean_text(self) -> None:
        clean = self.train("--steps 2")["val_loss"]
        folder = self.folder / "mes écrits"
        folder.mkdir()
        (folder / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
        for data in (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT[:-1].encode(), TEXT.encode("utf-16")):
            (folder / "a b.txt").write_bytes(data)
            self.assertEqual(self.train("--steps 2", folder.name)["val_loss"], clean)
        (folder / "a b.txt").write_bytes(TEXT.encode("latin-1", "ignore"))
        self.refuse(self.command("", folder.name), "Latin-1")

    def test_bad_input_is_named(self) -> None:
        (self.folder / "short").write_text("x" * 71)
        self.refuse(self.command("", "short"), "short is too short")
        self.refuse(self.command("", "absent"), "absent")
        self.refuse(self.command("--json absent/result.json"), "absent/result.json")
        self.refuse(self.command("--json short/result.json"), "cannot write short/result.json")
        self.refuse(self.command("--json ./text"), "text is the text, and would be overwritten")
        self.refuse(self.command("", ""), "--text: the path is empty", 2)
        self.refuse([*self.command("--out"), ""], "--out: the path is empty", 2)
        self.refuse(self.command("--profile trace.json --max-seconds 1"), "excludes", 2)
        self.refuse(self.command("--out text"), "cannot make the folder text")
        self.refuse(self.command("--out run --resume"), "there is no run/checkpoint")
        self.refuse(self.command("--accumulate 3"), "a batch of 2 does not divide")
        self.refuse(self.command("--width 30"), "30 does not divide into 4 --heads")
        self.refuse(self.command("--width 12 --positions rope"), "even size, not 3")
        self.refuse(self.command("--muon-lr 0.1"), "needs --optimizer muon")
        self.refuse(self.command("--device cuda:99"), "cuda")
        for options in ("--steps 0", "--steps x", "--lr nan", "--preset huge", "--resume", "--seed -1", "--seed 010"):
            self.refuse(self.command(options), options.split()[0], 2)
        self.refuse([PROGRAM, "sample", "--model", "."], CHECKPOINT)


class NothingLost(Case):
    def test_resuming_equals_never_stopping(self) -> None:
        recipe = "--dropout 0.1 --eval-every 2"
        self.train(f"{recipe} --steps 6 --out whole")
        self.train(f"{recipe} --steps 3 --out parts")
        self.train(f"{recipe} --steps 6 --out parts --resume --no-capture")
        self.assertTrue(self.read(f"whole/{CHECKPOINT}") == self.read(f"parts/{CHECKPOINT}"))
        self.assertEqual(self.train(f"{recipe} --steps 6 --out parts --resume")["steps"], 6)

    def test_muon_and_the_average_learn_and_resume(self) -> None:
        recipe = f"{SMALL} --preset fast --warmup-steps 0 --average-steps 4 --eval-every 5"
        whole = self.train(f"{recipe} --steps 20 --out whole")
        self.assertLess(whole["val_loss"], self.train(f"{recipe} --steps 20 --muon-lr 0")["val_loss"] - 0.05)
        self.train(f"{recipe} --steps 7 --out parts")
        self.refuse(self.command(f"{recipe} --out parts --resume --optimizer adamw"), "optimizer was muon")
        self.train(f"{recipe} --steps 20 --out parts --resume")
        for file in (CHECKPOINT, BEST):
            self.assertTrue(self.read(f"whole/{file}") == self.read(f"parts/{file}"))
        self.execute([PROGRAM, "sample", "--model", f"parts/{CHECKPOINT}", "--tokens", "1"], check=True)

    def test_a_validation_that_ctrl_c_cuts_short_is_made_up(self) -> None:
        recipe = f"{SMALL} --eval-every 1"
        process = self.start_until(self.command(f"{recipe} --steps 999999 --out run"), "run/log.csv")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(600), 0)
        steps = self.saved_step("run") + 1
        self.train(f"{recipe} --steps {steps} --out run --resume")
        self.train(f"{recipe} --steps {steps} --out whole")
        self.assertEqual(self.validations("run"), self.validations("whole"))
        self.assertTrue(self.read(f"whole/{CHECKPOINT}") == self.read(f"run/{CHECKPOINT}"))

    def test_a_folder_serves_one_run_and_a_kill_before_any_save_gets_advice_that_works(self) -> None:
        process = self.start_until(self.command(f"{SMALL} --steps 999999 --save-every 999999 --out run"), "run/log.csv")
        self.refuse(self.command("--steps 1 --out run --overwrite"), "in use by another run")
        process.kill()
        process.wait()
        self.refuse(self.command("--steps 1 --out run"), "but no checkpoint; pass --overwrite")
        self.assertEqual(self.train("--steps 1 --out run --overwrite")["steps"], 1)

    def test_it_saves_when_its_log_has_no_reader(self) -> None:
        for out, request in (("interrupted", signal.SIGINT), ("hung-up", signal.SIGHUP)):
            command = self.command(f"{SMALL} --steps 999999 --save-every 999999 --eval-every 1 --out {out}")
            with subprocess.Popen(
                command,
                cwd=self.folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            ) as process:
                assert process.stdout is not None
                next(line for line in process.stdout if b"validation" in line)
                process.stdout.close()
                process.send_signal(request)
            self.assertEqual(self.saved_step(out), self.logged_steps(out)[-1])

    def test_a_run_inside_its_text_folder_resumes(self) -> None:
        self.train("--steps 1 --out run", ".")
        self.assertEqual(self.train("--steps 2 --out run --resume", ".")["steps"], 2)

    def test_nothing_replaces_a_good_checkpoint(self) -> None:
        def fill_the_disk() -> None:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

        self.train("--steps 2 --out run")
        good = self.read(f"run/{CHECKPOINT}")
        (self.folder / "other").write_text(TEXT[1:] + TEXT[0], encoding="utf-8")
        self.refuse(self.command("--steps 3 --out run"), "pass --resume or --overwrite")
        self.refuse(self.command("--steps 3 --out run --resume --lr 0.5"), "lr was 0.001 and is now 0.5")
        self.refuse(self.command("--steps 3 --out run --resume --preset char"), "layers was 4 and is now 6")
        self.refuse(self.command("--steps 3 --out run --resume", "other"), "text was")
        self.refuse(self.command(f"--steps 3 --out run --resume --json run/{CHECKPOINT}"), "would be overwritten")
        self.refuse(self.command("--steps 1 --out run --resume"), "beyond --steps 1")
        self.refuse(self.command("--steps 3 --out run --resume"), CHECKPOINT, preexec_fn=fill_the_disk)
        self.refuse(self.command("--steps 9 --out run --overwrite --save-every 1 --lr 1e38"), "is not finite")
        self.assertTrue(self.read(f"run/{CHECKPOINT}") == good)
        self.assertEqual(self.logged_steps("run")[:2], [1, 2])
        self.assertNotIn(b"e+3", self.read("run/log.csv"))
        self.assertEqual(sorted(os.listdir(self.folder / "run")), [BEST, CHECKPOINT, "log.csv", "loss.svg"])
        self.train("--steps 4 --out run --overwrite --save-every 3")
        self.assertEqual(self.logged_steps("run"), [1, 2, 3, 4])

    def test_a_folder_that_takes_no_bytes_is_refused_before_the_work(self) -> None:
        def take_no_bytes() -> None:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

        self.train(f"{SMALL} --steps 2 --out run")
        command = self.command(f"{SMALL} --steps 999999 --save-every 999999 --out run --resume")
        self.refuse(command, "cannot write to the folder run", preexec_fn=take_no_bytes)
        self.assertEqual(self.saved_step("run"), 2)

    def test_ctrl_c_saves(self) -> None:
        for attempt in range(8):
            out = f"run{attempt}"
            process = self.start_until(
                self.command(f"--steps 999999 --save-every 999999 --out {out}"), f"{out}/log.csv"
            )
            time.sleep(0.013 * attempt)  # so that it meets different kernels
            process.send_signal(signal.SIGTERM if attempt % 2 else signal.SIGINT)
            self.assertEqual(process.wait(600), 0)
            self.assertEqual(self.saved_step(out), self.logged_steps(out)[-1])

    def test_a_kill_while_saving_leaves_a_checkpoint_that_resumes(self) -> None:
        process = self.start_until(self.command("--steps 999999 --save-every 1 --out run"), "run/loss.svg")
        while not (self.folder / "run" / f"{CHECKPOINT}.partial").exists():
            self.assertIsNone(process.poll())
        process.kill()
        process.wait()
        steps = self.saved_step("run") + 1
        self.train(f"--steps {steps} --out run --resume")
        self.train(f"--steps {steps} --out whole")
        self.assertTrue(self.read(f"whole/{CHECKPOINT}") == self.read(f"run/{CHECKPOINT}"))
        self.assertEqual(self.logged_steps("run"), list(range(1, steps + 1)))


@unittest.skipUnless(LAUNCHER, "needs MPI")
class Ranks(Case):
    def test_two_ranks_match_one_and_resume_as_one(self) -> None:
        alone = self.train("--steps 50 --dtype f32")
        together = self.train("--steps 50 --dtype f32 --out run", ranks=2)
        self.assertEqual(together["ranks"], 2)
        self.assertAlmostEqual(together["val_loss"], alone["val_loss"], delta=2e-3)
        self.assertEqual(len(self.logged_steps("run")), len(set(self.logged_steps("run"))))
        self.assertLess(self.train("--steps 55 --dtype f32 --out run --resume")["val_loss"], together["val_loss"])

    def test_a_batch_that_does_not_divide_is_refused(self) -> None:
        done = self.execute(self.command("--steps 1", ranks=3))
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("a batch of 2 does not divide", done.stderr)

    def test_the_job_ends_when_a_rank_fails_or_dies(self) -> None:
        self.assertNotEqual(self.execute(self.command("--out text", ranks=2)).returncode, 0)  # only rank 0 finds out
        job = self.start_until(self.command("--steps 999999 --save-every 2 --out run", ranks=2), "run/loss.svg")
        ranks = [pid for path in Path(f"/proc/{job.pid}/task").glob("*/children") for pid in path.read_text().split()]
        os.kill(int(ranks[-1]), signal.SIGKILL)
        self.assertNotEqual(job.wait(600), 0)
        self.train(f"--steps {self.saved_step('run') + 1} --out run --resume", ranks=2)


if __name__ == "__main__":
    unittest.main()
