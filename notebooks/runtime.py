"""Installs the project for a notebook, and runs the notebook's later cells where it is installed.

A hosted kernel has imported NumPy before its first cell. JAX needs a newer NumPy, and a process
cannot change the one that it has loaded. So the project gets a virtual environment and a kernel of
its own, and the notebook's kernel passes each later cell on to that one. Cells that mention
`google.colab` stay behind, since only the notebook's own kernel can talk to Colab.

This file runs before anything is installed, so it imports only what every kernel has.
"""

import atexit
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import publish_display_data
from jupyter_client import KernelManager

CLONE = Path(__file__).resolve().parents[1]
LOCAL = Path(tempfile.gettempdir(), f"runkit-notebook-{os.getuid()}")
"""On the runtime's own disk, never on Drive."""
TOOLS = "ipykernel", "pip"
LAUNCH = """
from IPython.core.application import SYSTEM_CONFIG_DIRS
from ipykernel.kernelapp import launch_new_instance
SYSTEM_CONFIG_DIRS.clear()  # Colab's settings there load modules that only its own Python has.
launch_new_instance()
"""


def start(*extras: str) -> None:
    """Install the project with these extras, and send the cells after this one to it."""
    shell = get_ipython()
    if earlier := getattr(shell, "project_kernel", None):
        earlier.stop()
    LOCAL.mkdir(mode=0o700, exist_ok=True)
    LOCAL.chmod(0o700)  # Fails on a folder that another user made.
    shell.project_kernel = ProjectKernel(install(extras))


def jax_for_this_runtime() -> str:
    """As an extra of JAX, the accelerator's plugin resolves to the version that JAX needs."""
    if os.environ.get("TPU_ACCELERATOR_TYPE") or any(
        Path(device).exists() for device in ("/dev/accel0", "/dev/vfio/0")
    ):
        return "jax[tpu]"
    if shutil.which("nvidia-smi") and not _run("nvidia-smi").returncode:
        return "jax[cuda12]"
    return "jax"


def install(extras: tuple[str, ...]) -> Path:
    """Returns the environment's Python. The runtime's own packages stay as they are."""
    python, jax = LOCAL / "venv/bin/python", jax_for_this_runtime()
    print(f"installing the project and {jax}, which takes a minute or two")
    if not python.exists():
        venv.create(LOCAL / "venv", symlinks=True)  # Colab's Python has no ensurepip.
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"
    project = f"{CLONE}[{','.join(extras)}]" if extras else CLONE
    done = _run(*pip, "--constraint", CLONE / "constraints.txt", project, jax, *TOOLS)
    if done.returncode:
        raise RuntimeError(f"the install failed:\n{done.stderr}")
    return python


def _run(*command: Any) -> subprocess.CompletedProcess:
    return subprocess.run(command, capture_output=True, text=True)


class ProjectKernel:
    """A second kernel. From now on it runs the notebook's cells, and they show its output."""

    def __init__(self, python: Path) -> None:
        self._manager = KernelManager()
        self._manager.kernel_spec.argv = [str(python), "-c", LAUNCH, "-f", "{connection_file}"]
        # PYTHONPATH would bring back the runtime's packages, and MPLBACKEND names one of them.
        inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MPLBACKEND")}
        defaults = {
            "RUNKIT_SCRATCH": str(LOCAL / "scratch"),
            "JAX_COMPILATION_CACHE_DIR": str(LOCAL / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        own = {
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "IPYTHONDIR": str(LOCAL / "ipython"),
        }
        self._manager.start_kernel(env=defaults | inherited | own)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(timeout=120)
        get_ipython().input_transformers_cleanup.append(self._redirect)
        atexit.register(self.stop)

    def stop(self) -> None:
        """Frees the accelerator, which one process holds at a time."""
        atexit.unregister(self.stop)
        get_ipython().input_transformers_cleanup.remove(self._redirect)
        self._client.stop_channels()
        # The manager's own shutdown needs an event loop, which is gone when the kernel exits.
        self._manager.provisioner.process.kill()
        self._manager.provisioner.process.wait()
        self._manager.cleanup_connection_file()

    def run(self, cell: str) -> None:
        """Raises if the cell does, which ends a "Run all"."""
        request, failure = self._client.execute(cell, allow_stdin=False), None
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=0.5)
            except queue.Empty:
                if self._manager.is_alive():
                    continue
                raise RuntimeError("the kernel died; it may have run out of memory") from None
            except KeyboardInterrupt:
                self._manager.interrupt_kernel()  # Training then saves its last step.
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            match message["msg_type"], message["content"]:
                case "stream", {"name": name, "text": text}:
                    print(text, end="", file=getattr(sys, name), flush=True)
                case "display_data" | "execute_result", {"data": data, "metadata": metadata}:
                    publish_display_data(data, metadata=metadata)
                case "error", content:
                    failure = CellFailed(content)
                case "status", {"execution_state": "idle"}:
                    break
        if failure:
            raise failure

    def _redirect(self, lines: list[str]) -> list[str]:
        if "google.colab" in (cell := "".join(lines)):
            return lines
        return [f"get_ipython().project_kernel.run({cell!r})\n"]


class CellFailed(Exception):
    """IPython shows the other kernel's traceback in place of this one's."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(f"{error['ename']}: {error['evalue']}")
        self._traceback = error["traceback"]

    def _render_traceback_(self) -> list[str]:
        return self._traceback
