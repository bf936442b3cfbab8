"""The limits of older kernels' verifiers, which the kernel that runs the tests may not have."""

import re
import subprocess

import pytest
import support


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_each_chain_of_calls_fits_the_stack_of_linux_5_15(architecture):
    path = support.ROOT / "crates" / "record" / "linux" / "bpf" / f"capture-{architecture}.o"
    listing = subprocess.check_output([support.tool("llvm-objdump-14"), "-dr", path], text=True)
    parts = re.split(r"^\w+ <(?!LBB)(\w+)>:$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2]))

    def deepest(name):
        """In bytes and in frames. Each frame is rounded up to 32 bytes."""
        offsets = re.findall(r"r10 - (\d+)|= r10\n.*\+= -(\d+)", bodies[name])
        own = max([1, *(int(direct or added) for direct, added in offsets)])
        chains = [deepest(callee) for callee in re.findall(r"R_BPF_64_32\s+(\w+)", bodies[name])]
        size, frames = map(max, zip((0, 0), *chains))
        return size + -(-own // 32) * 32, frames + 1

    size, frames = map(max, zip(*map(deepest, bodies)))
    assert deepest("on_switch")[1] > 3
    assert size <= 512 and frames <= 8
