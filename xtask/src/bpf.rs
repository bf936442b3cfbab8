//! Compiles the BPF program. Its objects are kept in the repository, so that users need no clang.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{root, run};

const FOLDER: &str = "crates/record/linux/bpf";

pub fn compile(check: bool) -> Result<()> {
    for architecture in ["x86_64", "aarch64"] {
        let name = format!("capture-{architecture}.o");
        let (built, kept) = (root().join("target").join(&name), Path::new(FOLDER).join(&name));
        // One compiler version and no absolute paths make the object the same everywhere.
        run(Command::new("clang-14")
            .current_dir(FOLDER)
            .args(
                "-target bpfel -mcpu=v3 -O2 -g -Wall -Werror -fdebug-compilation-dir=.".split(' '),
            )
            .args([&format!("-DTARGET_{architecture}"), "-c", "capture.c", "-o"])
            .arg(&built))?;
        run(Command::new("llvm-strip-14").arg("--strip-debug").arg(&built))?;
        if check {
            let same = std::fs::read(&built)? == std::fs::read(&kept)?;
            ensure!(same, "{} is out of date; run `cargo xtask bpf`", kept.display());
        } else {
            std::fs::copy(&built, &kept)?;
        }
    }
    Ok(())
}
