//! `cargo xtask`: the project's chores. Each does its own set-up.

mod bpf;
mod checks;
mod cross;
mod fuzz;
mod guest;
mod shell;

use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;

use shell::{cargo, root, run};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Record an example program and print its report
    Demo,
    /// Run the Rust and the end-to-end tests
    Test {
        /// Also every supported interpreter and server, and the slow tests
        #[arg(long)]
        exhaustive: bool,
        /// Run only the end-to-end tests, with these arguments for pytest
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        pytest: Vec<String>,
    },
    /// Type-check the other platforms, and test Windows under Wine and aarch64 Linux under qemu
    CrossTest {
        /// Only type-check
        #[arg(long)]
        check: bool,
        /// Only build and test, with these arguments for pytest
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, conflicts_with = "check")]
        pytest: Vec<String>,
    },
    /// Boot older kernels under qemu, and test both captures there
    GuestTest {
        /// Debian's kernel of this version; by default each in turn
        #[arg(long)]
        linux: Option<guest::Linux>,
        /// Arguments for pytest in the guest, in place of the usual tests
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        pytest: Vec<String>,
    },
    /// Run the formatters' checks, the linters and the type checkers
    Lint,
    /// Install the tests' Python packages into target/venv
    Venv,
    /// Time stackloom beside its peers
    Bench {
        /// Names of files in bench/, such as `recording`; by default all
        topics: Vec<String>,
    },
    /// Feed damaged input to the parsers, guided by coverage; needs a C++ compiler
    Fuzz {
        /// The name of a file in fuzz/src/targets; by default each in turn
        target: Option<String>,
        /// How long to fuzz each target
        #[arg(long, default_value_t = 600)]
        seconds: u32,
        /// Only run this input, as libFuzzer saved it in target/fuzz/found
        #[arg(long, requires = "target")]
        replay: Option<std::path::PathBuf>,
    },
    /// Compile the BPF program, which needs clang 14
    Bpf {
        /// Fail if the objects in the repository are not what the source gives
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<()> {
    std::env::set_current_dir(root())?;
    match Task::parse() {
        Task::Demo => demo(),
        Task::Test { exhaustive, pytest } => checks::test(exhaustive, &pytest),
        Task::Venv => checks::test_venv().map(drop),
        Task::CrossTest { check, pytest } => cross::test(check, &pytest),
        Task::GuestTest { linux, pytest } => guest::test(linux, &pytest),
        Task::Lint => checks::lint(),
        Task::Bench { topics } => checks::bench(topics),
        Task::Fuzz { target, seconds, replay } => fuzz::fuzz(target, seconds, replay),
        Task::Bpf { check } => bpf::compile(check),
    }
}

fn demo() -> Result<()> {
    let trace = "target/demo.loom";
    let stackloom = || Command::new("target/demo/stackloom");
    run(&mut cargo("build --profile demo -p stackloom"))?;
    // A launcher such as pyenv's would put dozens of shell processes into the report.
    let asked = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
    let python = String::from_utf8(asked.context("the demo needs python3 on PATH")?.stdout)?;
    run(stackloom().args(["record", "-o", trace, "--", python.trim(), "examples/shop.py"]))?;
    run(stackloom().args(["report", trace]))
}
