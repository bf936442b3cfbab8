"""Real containers, under Podman and runc, on an image that is this machine's own files."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest
import support
from otlp_support import samples
from recording_support import until

PYTHON = "/usr/bin/python3"
PROGRAM = "import time\ndef nap(): time.sleep(0.5)\nprint('up', flush=True)\nnap()"
DOCUMENTED = ["--cap-add=BPF", "--cap-add=PERFMON", "--cap-add=SYS_PTRACE"]
NO_LOCKED_MEMORY = "--ulimit=memlock=0:0"


@pytest.fixture
def podman(tmp_path):
    """Gives the command line of a container that has /usr, the command and the test's folder."""
    support.need_root()
    image = tmp_path / "image"
    (image / "etc").mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    base = [support.tool("podman"), "--runtime", support.tool("runc"), "--storage-driver=vfs"]
    base += ["--cgroup-manager=cgroupfs", "--events-backend=none", "--root", tmp_path / "storage"]
    name = f"stackloom-test-{uuid.uuid4().hex}"

    def command(flags, *program):
        mounts = ["/usr:/usr:ro", f"{support.STACKLOOM}:/stackloom:ro", f"{tmp_path}:/work"]
        # Podman's own default limits are more than some machines allow.
        limits = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
        options = ["--rm", "--network=none", "--workdir=/work", f"--name={name}", *limits]
        options += [f"--volume={mount}" for mount in mounts]
        return [*base, "run", *options, *flags, "--rootfs", image, *program]

    yield command
    subprocess.run([*base, "rm", "--force", "--time=0", "--ignore", name], capture_output=True)


def inside(podman, flags, *args, status=0):
    command = podman(flags, "/stackloom", *args)
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result


def kernel_finding(podman, flags):
    findings = json.loads(inside(podman, flags, "doctor", "--json").stdout)
    return next(finding for finding in findings if finding["name"] == "kernel capture")


def assert_nap_is_recorded(capture):
    assert support.run_json("info")["capture"] == capture
    waits = support.run_json("report", "--view", "waits")["waits"]
    assert any(wait["reason"] == "sleep" and "nap (" in str(wait["stack"]) for wait in waits)


def test_a_default_container_gets_the_portable_capture_and_a_remedy_that_works(podman):
    inside(podman, [], "record", "--", PYTHON, "-c", PROGRAM)
    assert_nap_is_recorded("portable")
    finding = kernel_finding(podman, [])
    assert not finding["works"] and "capabilities" in finding["detail"]
    words = finding["remedy"].replace(";", "").split()
    flags = [f"--cap-add={words[at + 1]}" for at, word in enumerate(words) if word == "--cap-add"]
    inside(podman, [*flags, NO_LOCKED_MEMORY], "record", "--", PYTHON, "-c", PROGRAM)
    assert_nap_is_recorded("kernel")


def test_podmans_seccomp_profile_is_named_as_the_obstacle(podman):
    refused = inside(podman, DOCUMENTED, "record", "--capture", "kernel", "--", "true", status=1)
    assert "seccomp" in refused.stderr and "--cap-add SYS_ADMIN" in refused.stderr
    finding = kernel_finding(podman, DOCUMENTED)
    assert "seccomp" in finding["detail"] and "SYS_ADMIN" in finding["remedy"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [["--privileged"], [*DOCUMENTED, "--security-opt=seccomp=unconfined", NO_LOCKED_MEMORY]],
    ids=["privileged", "capabilities"],
)
def test_a_container_with_privileges_gets_the_kernel_capture(podman, flags):
    inside(podman, flags, "record", "--", PYTHON, "-c", PROGRAM)
    assert_nap_is_recorded("kernel")


def test_the_host_attaches_to_a_container(podman, spawn, capture):
    endless = PROGRAM + "\nwhile True: nap()"
    container = spawn(
        *podman([f"--pidfile={os.getcwd()}/pid", "--user=1234"], PYTHON, "-c", endless)
    )
    assert container.stdout.readline() == "up\n"
    pid = until(Path("pid").read_text)
    support.run("record", "--capture", capture, "--duration", 0.7, "--pid", pid)
    assert_nap_is_recorded(capture)


def test_a_container_is_a_target_until_it_ends(podman, spawn, capture, runtime):
    waiting = "input('up\\n')\n" + PROGRAM
    command = podman([f"--cidfile={os.getcwd()}/id", "--interactive"], PYTHON, "-c", waiting)
    container = spawn(*command)
    assert container.stdout.readline() == "up\n"
    whole_id = Path("id").read_text()
    support.run(
        "start", "s", "-o", "trace.loom", "--capture", capture, "--container", whole_id[:12]
    )
    enter = [*command[: command.index("run")], "exec", whole_id, PYTHON, "-c"]
    subprocess.run([*enter, "import time\ndef visit(): time.sleep(1)\nvisit()"], check=True)
    print(file=container.stdin, flush=True)
    until(lambda: not support.run_json("status"))
    assert_nap_is_recorded(capture)
    assert "visit (" in support.run("report", "--view", "waits", "--json").stdout
    otlp = support.run("export", "--format", "otlp", text=False).stdout
    assert {sample.resource["container.id"] for sample in samples(otlp)} == {whole_id}
