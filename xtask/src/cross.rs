//! Builds for the other platforms, and tests them as far as this one can.

use std::process::Command;

use anyhow::{Context, Result};

use crate::checks::test_venv;
use crate::shell::{cargo, root, run};

const WINDOWS: &str = "x86_64-pc-windows-gnu";
const ARM_LINUX: &str = "aarch64-unknown-linux-gnu";
const TYPE_CHECKED: [&str; 3] = ["x86_64-pc-windows-msvc", ARM_LINUX, "aarch64-apple-darwin"];
/// conda-forge has no standard library for MinGW.
const BUILD_STD: (&str, &str) = ("CARGO_UNSTABLE_BUILD_STD", "std,panic_unwind");
/// Quicker to build. The Windows build is optimised, since its samples are measured.
const UNOPTIMISED: (&str, &str) = ("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
const SHIPPED: &str = "-p stackloom -p stackloom-python -p stackloom-pyprovider";

pub fn test(only_check: bool, pytest: &[String]) -> Result<()> {
    run(Command::new("bash").arg(".ci/cross-tools.sh").args(only_check.then_some("--check")))?;
    if pytest.is_empty() {
        TYPE_CHECKED.into_iter().try_for_each(check)?;
    }
    if only_check {
        return Ok(());
    }
    let mut windows = cross_cargo(&format!("build {SHIPPED} --target {WINDOWS}"))?;
    run(windows.envs([BUILD_STD]))?;
    let mut wheel = test_venv()?.python("-m pip wheel --quiet . --wheel-dir target/cross-wheel");
    wheel.envs([BUILD_STD, ("CARGO_BUILD_TARGET", WINDOWS), ("STACKLOOM_BUILD_PROFILE", "dev")]);
    run(with_cross_tools(&mut wheel)?)?;
    let mut arm = cross_cargo(&format!(
        "build -p stackloom --target {ARM_LINUX} --target-dir target/cross-arm"
    ))?;
    arm.envs([UNOPTIMISED]);
    run(arm.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc"))?;
    // What the other builds are compared with.
    run(&mut cargo("build"))?;
    run(test_venv()?.python("-m pytest tests/cross").args(pytest))
}

fn check(target: &str) -> Result<()> {
    let mut clippy = cross_cargo(&format!(
        "clippy {SHIPPED} -p stackloom-heap -p stackloom-hooks --target {target}"
    ))?;
    // Nothing is linked, so the C code of dependencies needs no compiler for the target. The empty
    // results must not get into a real build.
    let stand_in = root().join("xtask/no-compiler.sh");
    clippy.env("TARGET_CC", &stand_in).env("TARGET_AR", &stand_in).envs([UNOPTIMISED]);
    run(clippy.args(["--target-dir", "target/cross-check", "--", "-D", "warnings"]))
}

fn cross_cargo(arguments: &str) -> Result<Command> {
    let mut command = Command::new("cargo");
    with_cross_tools(command.args(arguments.split_whitespace()))?;
    Ok(command)
}

/// Puts first the oldest supported Rust, which has the other platforms' standard libraries.
fn with_cross_tools(command: &mut Command) -> Result<&mut Command> {
    let home = std::env::home_dir().context("there is no home folder")?;
    let (tools, own) = (home.join(".cache/stackloom/rust-cross/bin"), std::env::var("PATH")?);
    command.env("PATH", format!("{}:{own}", tools.display()));
    // For building the standard library.
    command.env("RUSTC_BOOTSTRAP", "1");
    Ok(command.env("CARGO_PROFILE_DEV_DEBUG", "false"))
}
