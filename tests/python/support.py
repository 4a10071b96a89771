import os
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FLASHT_TEST_BUILD", ROOT / "build"))
EMULATOR = {
    "FLASHT_DRIVER": BUILD / "tests/emulator/libemulated_driver.so",
    "FLASHT_NVRTC": BUILD / "tests/emulator/libemulated_nvrtc.so",
}
SMALL_RUN = ("run", "--head-dim", "16", "--batch", "1", "--heads", "1", "--seqlen", "70")


def has_gpu():
    return subprocess.run([BUILD / "flasht", "doctor"], capture_output=True).returncode == 0


@dataclass(frozen=True)
class Program:
    directory: Path
    path: Path = BUILD / "flasht"
    settings: dict = field(default_factory=dict)

    @property
    def cache(self):
        return self.directory / "cache"

    def using(self, **settings):
        return replace(self, settings=self.settings | settings)

    def on_emulator(self):
        return self.using(**EMULATOR)

    def start(self, *arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FLASHT_")}
        environment |= {"FLASHT_NVRTC": os.environ.get("FLASHT_NVRTC", ""), "FLASHT_CACHE_DIR": self.cache}
        return subprocess.Popen(
            [self.path, *map(str, arguments)],
            cwd=self.directory,
            env={name: str(value) for name, value in (environment | self.settings).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def __call__(self, *arguments, status=0):
        """Its output and errors, together."""
        process = self.start(*arguments)
        output = process.communicate(timeout=300)[0]
        assert process.returncode == status, output
        return output
