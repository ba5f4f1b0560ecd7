"""Runs the example programs in a scratch folder."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any


class ProgramCase(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def execute(self, command: list[str], **more: Any) -> subprocess.CompletedProcess[str]:
        more.setdefault("stdout", subprocess.PIPE)
        return subprocess.run(command, cwd=self.folder, stderr=subprocess.PIPE, encoding="utf-8", timeout=600, **more)

    def result(self, command: list[str]) -> dict[str, Any]:
        done = self.execute([*command, "--json", "result.json"])
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads((self.folder / "result.json").read_bytes())

    def refuse(self, command: list[str], cause: str, status: int = 1, **more: Any) -> None:
        done = self.execute(command, **more)
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertIn(cause, done.stderr.splitlines()[-1])
